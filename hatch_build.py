"""Builds the probe into a wheel, or in place for an editable install."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLED = (
    *(
        "allocators/build/*.so",
        "allocators/*.toml",
        "allocators/probe/shared.h",
        "allocators/probe/leakhunt_pool.h",
    ),
    *("scenarios/*.py", "scenarios/djl_*/*.*"),
)


class ProbeBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        builder = runpy.run_path(str(root / "allocators/build_probe.py"))
        builder["compile_probe"](builder["PROBE"], [])
        if version == "editable":
            return  # the package finds its files in the checkout
        for pattern in BUNDLED:
            for path in root.glob(pattern):
                destination = f"leakhunt/_bundled/{path.relative_to(root)}"
                build_data["force_include"][str(path)] = destination
        # The probe uses no Python ABI: one wheel serves every interpreter on the platform.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{builder['target_machine']()}"
