"""Compiles the probe. Any arguments are passed to the compiler."""

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "allocators/probe"
PROBE = ROOT / "allocators/build/libleakhunt-probe.so"
FLAGS = [
    *("-std=gnu11", "-O2", "-g", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE"),
    *("-Wall", "-Wextra", "-fvisibility=hidden", "-fno-plt"),
    "-Iallocators/probe",
    "-fexceptions",  # std::bad_alloc and thread cancellation unwind through the hooks
    "-fno-builtin",  # or the compiler may turn code inside malloc into a call of malloc
    "-fno-tree-vectorize",  # two plain additions beat one through a vector register
    "-Wl,-z,now",  # a lazy binding inside a hook would enter the loader
]


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "cc"))


def target_machine() -> str:
    """Returns the processor that the compiler builds for, which need not be this machine's."""
    return subprocess.check_output([*_compiler(), "-dumpmachine"], text=True).partition("-")[0]


def compile_probe(output: Path, extra_flags: list[str]) -> None:
    compiler = _compiler()
    if sys.platform != "linux":
        sys.exit("leakhunt needs Linux with glibc. On another system, run it in a container.")
    if not shutil.which(compiler[0]):
        sys.exit(
            f"leakhunt compiles a small C library, and found no compiler ({compiler[0]}). "
            "Install one, for example with `apt-get install gcc libc6-dev`, or set CC."
        )
    output.parent.mkdir(exist_ok=True)
    sources = sorted(str(path.relative_to(ROOT)) for path in SOURCES.rglob("*.c"))
    # A running soak may have the old file mapped, so it is replaced and never overwritten.
    fresh = output.with_suffix(f".{os.getpid()}")
    # The supervisor reads the layout from the same header, and compares this checksum.
    checksum = zlib.crc32((SOURCES / "shared.h").read_bytes())
    flags = [*FLAGS, f"-ffile-prefix-map={ROOT}=.", f"-DLAYOUT_CHECKSUM={checksum}", *extra_flags]
    subprocess.run([*compiler, *flags, *sources, "-o", fresh, "-ldl", "-lm"], cwd=ROOT, check=True)
    fresh.replace(output)


if __name__ == "__main__":
    compile_probe(PROBE, sys.argv[1:])
