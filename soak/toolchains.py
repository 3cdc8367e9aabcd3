"""Finds the compilers for glibc 2.28, and the releases of glibc, that `make` has fetched."""

import platform
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
OLDEST_GLIBC = "2.28"
THIS_MACHINE = platform.machine()


def compiler(name: str, machine: str = THIS_MACHINE) -> Path:
    return TOOLS / f"manylinux-{machine}/bin/{machine}-conda-linux-gnu-{name}"


def glibc_folder(glibc: str, machine: str) -> Path:
    tool = f"manylinux-{machine}" if glibc == OLDEST_GLIBC else f"glibc-{glibc}"
    return TOOLS / tool / f"{machine}-conda-linux-gnu/sysroot/lib64"


def loader(glibc: str, machine: str) -> Path:
    return next(glibc_folder(glibc, machine).parent.glob("lib*/ld-linux*"))


def flags_to_start_under(glibc: str, machine: str = THIS_MACHINE) -> list[str]:
    """Returns the linker flags that make a program use that release's loader and libraries."""
    cxx_runtime = next(TOOLS.glob(f"manylinux-{machine}/lib/gcc/*/*/libstdc++.so.6")).parent
    return [
        f"-Wl,--dynamic-linker={loader(glibc, machine)}",
        f"-Wl,--disable-new-dtags,-rpath={glibc_folder(glibc, machine)}:{cxx_runtime}",
    ]
