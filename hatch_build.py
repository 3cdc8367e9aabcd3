"""Compiles the probe while a wheel, or an editable install, is built."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROBE = "allocators/build/libleakhunt-probe.so"
FLAGS = [
    *("-std=gnu11", "-O2", "-g", "-shared", "-fPIC", "-pthread", "-D_GNU_SOURCE"),
    *("-Wall", "-Wextra", "-fvisibility=hidden", "-fno-plt"),
    "-fexceptions",  # std::bad_alloc and thread cancellation unwind through the hooks
    "-fno-builtin",  # or the compiler may turn code inside malloc into a call of malloc
    "-fno-tree-vectorize",  # two plain additions beat one through a vector register
    "-Wl,-z,now",  # a lazy binding inside a hook would enter the loader
]


def compile_probe(root: Path, output: Path, extra_flags: list[str]) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if sys.platform != "linux":
        sys.exit("leakhunt needs Linux with glibc. On another system, run it in a container.")
    if not shutil.which(compiler[0]):
        sys.exit(
            f"leakhunt compiles a small C library, and found no compiler ({compiler[0]}). "
            "Install one, for example with `apt-get install gcc libc6-dev`, or set CC."
        )
    output.parent.mkdir(exist_ok=True)
    sources = sorted(str(path.relative_to(root)) for path in root.glob("allocators/probe/*.c"))
    # A running soak may have the old file mapped, so it is replaced and never overwritten.
    fresh = output.with_suffix(f".{os.getpid()}")
    flags = [*FLAGS, f"-ffile-prefix-map={root}=.", *extra_flags]
    subprocess.run([*compiler, *flags, *sources, "-o", fresh, "-ldl", "-lm"], cwd=root, check=True)
    fresh.replace(output)


class ProbeBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        compile_probe(root, root / PROBE, [])
        if version == "editable":
            return  # the package finds its files in the checkout
        for pattern in (PROBE, "allocators/*.toml", "scenarios/*.py"):
            for path in root.glob(pattern):
                destination = f"leakhunt/_bundled/{path.relative_to(root)}"
                build_data["force_include"][str(path)] = destination
        # The probe uses no Python ABI: one wheel serves every interpreter on the platform.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")


if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    compile_probe(here, here / PROBE, sys.argv[1:])
