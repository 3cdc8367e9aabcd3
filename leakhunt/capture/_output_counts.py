"""Takes in the agent's counts of error replies and of results that are not finite."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from leakhunt.agent._channel import OUTPUTS
from leakhunt.capture.probe._journal import printable
from leakhunt.record._recording import Finiteness, Recording, Replies


def read_outputs(spool: Path, recording: Recording, scrub: Callable[[str], str]) -> None:
    """The agent replaces the file after each window, so the counts outlive a crash."""

    def storable(fields: dict[str, Any]) -> dict[str, Any]:
        return {
            name: scrub(printable(value)) if isinstance(value, str) else value
            for name, value in fields.items()
        }

    if (spool / OUTPUTS).exists():
        counts = json.loads((spool / OUTPUTS).read_bytes(), object_hook=storable)
        recording.replies = msgspec.convert(counts["replies"], Replies | None)
        recording.finiteness = msgspec.convert(counts["finiteness"], Finiteness | None)
