"""Reads `@pytest.mark.leakhunt`."""

from pathlib import Path
from typing import Any

import pytest

from leakhunt.analysis._gate import Budgets
from leakhunt.hunt._options import SoakOptions
from leakhunt.record._units import parse_size


def read_marker(item: pytest.Item, out: Path) -> tuple[SoakOptions, Budgets]:
    settings: dict[str, Any] = {}
    for marker in reversed(list(item.iter_markers("leakhunt"))):
        settings |= marker.kwargs
    leak = settings.get("max_leak")
    return SoakOptions(
        scenario=item.nodeid,
        out=out,
        iterations=settings.get("iterations"),
        allocators=(settings.get("allocator", "system"),),
    ), Budgets(parse_size(str(leak)) if leak else None)
