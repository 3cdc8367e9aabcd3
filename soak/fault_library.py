"""Compiles faults.cpp, for the tests and the benchmarks."""

import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("faults.cpp")
_FLAGS = ["-std=c++17", "-O2", "-g", "-fno-optimize-sibling-calls", "-Wall", "-Wextra", "-Werror"]


def build_faults(folder: Path) -> Path:
    library = folder / "libfaults.so"
    subprocess.run(
        ["c++", *_FLAGS, "-shared", "-fPIC", "-pthread", SOURCE, "-o", library], check=True
    )
    return library
