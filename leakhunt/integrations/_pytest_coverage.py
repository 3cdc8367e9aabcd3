"""Lets a test that runs in another process count towards this one's coverage."""

import sys
from pathlib import Path
from typing import Any

# These would start a tracer for the whole life of the soaked process.
UNCOVERED_ENVIRONMENT = ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG", "COV_CORE_SOURCE")


class CoverageRelay:
    def __init__(self, data_file: Path) -> None:
        self._data_file = data_file
        self._module: Any = sys.modules.get("coverage")
        self._running: Any = self._module and self._module.Coverage.current()

    def settings(self) -> dict[str, object] | None:
        """The arguments of `coverage.Coverage` that measure what this process measures."""
        if not self._running:
            return None
        return {
            "data_file": str(self._data_file),
            "data_suffix": True,
            "config_file": self._running.config.config_file or False,
            **{
                name: self._running.get_option(f"run:{name}")
                for name in ("branch", "source", "source_pkgs", "include", "omit")
            },
        }

    def merge(self) -> None:
        for path in self._data_file.parent.glob(f"{self._data_file.name}.*"):
            data = self._module.CoverageData(str(path))
            data.read()
            self._running.get_data().update(data)
