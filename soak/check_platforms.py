"""Runs the probe's tests and real soaks from the wheel, under other releases of glibc and on Arm.

On each platform everything is that platform's: leakhunt's own Python, the probe, and the programs
that the tests compile. Arm is emulated by qemu, which is registered in a private namespace only.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import toolchains
from toolchains import OLDEST_GLIBC, THIS_MACHINE, TOOLS

ROOT = TOOLS.parent
_SCRATCH = TOOLS / "platforms"
_PYTHON = "3.12"
_PACKAGES = [
    "greenlet",
    "onnx",
    "onnxruntime",
    "pyarrow",
    "hypothesis",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
]
_TESTS = [
    "tests/process/probe/test_wrapped_calls.py",
    "tests/process/probe/test_external_data.py",
    "tests/process/probe/test_probe_counts.py",
    "tests/process/probe/test_probe_safety.py",
    "tests/process/probe/test_pools.py",
    "tests/process/judge/test_native_leaks.py",
    "tests/process/judge/test_python_leaks.py::test_the_holder_is_named_and_the_twin_is_cleared",
    "tests/process/probe/hazards/test_hazards.py::test_under_each_allocator",
]
# A hook depends on how the processor passes arguments. polars cannot be hooked on Arm.
_POOL_TEST = "tests/process/probe/hazards/test_hazards.py::test_in_a_librarys_pool"
_POOL_TESTS = [f"{_POOL_TEST}[{library}-system]" for library in ("onnxruntime", "pyarrow")]
# These bring an interpreter or a compiler of their own, and so would not test the platform.
_NEVER = ["test_python_objects_are_counted_once", "test_under_the_oldest_glibc"]
# The emulator's own memory is in RSS and grows with each thread. It maps no library as executable.
_NOT_EMULATED = ["test_the_parts_of_rss_add_up", "unjoined", "test_the_library_that_holds_a_buffer"]
_DEBIANS_ALLOCATORS = ["jemalloc", "mimalloc", "tcmalloc"]
# The first 20 bytes of an aarch64 program, and which of their bits matter.
_ARM_MAGIC = r"\x7fELF\x02\x01\x01" + r"\x00" * 9 + r"\x02\x00\xb7\x00"
_ARM_MASK = r"\xff" * 7 + r"\x00" + r"\xff" * 8 + r"\xfe\xff\xff\xff"
_ARM_CORE = (
    "processor : {}\nFeatures : fp asimd\nCPU implementer : 0x41\nCPU architecture: 8\n"
    "CPU variant : 0x3\nCPU part : 0xd0c\nCPU revision : 1\n\n"
)


class Platform(NamedTuple):
    machine: str
    glibc: str

    @property
    def name(self) -> str:
        return f"{self.machine}-{self.glibc}"


PLATFORMS = [
    *(Platform("x86_64", glibc) for glibc in (OLDEST_GLIBC, "2.34", "2.39")),
    *(Platform("aarch64", glibc) for glibc in (OLDEST_GLIBC, "2.39")),
]


def _run(*command: object, environment: dict[str, str] | None = None) -> None:
    subprocess.run(list(map(str, command)), cwd=ROOT, env=environment, check=True)


def _install_wheel(machine: str) -> None:
    dist = _SCRATCH / f"dist-{machine}"
    _run("rm", "-rf", dist)
    _run("make", "-s", "dist", f"MACHINE={machine}", f"DIST={dist}")
    _run(
        *(sys.executable, "-m", "uv", "pip", "install", "-q", "--only-binary", ":all:"),
        *("--python-version", _PYTHON, "--python-platform", f"{machine}-manylinux_2_28"),
        *("--target", TOOLS / f"python-{machine}/lib/python{_PYTHON}/site-packages"),
        *("--reinstall-package", "leakhunt-profiler", *dist.glob("*.whl"), *_PACKAGES),
    )


def _make_python(platform: Platform) -> Path:
    """Returns a copy of the interpreter that starts with the platform's own glibc."""
    home = TOOLS / f"python-{platform.machine}"
    python = home / f"bin/python-glibc-{platform.glibc}"
    libraries = toolchains.glibc_folder(platform.glibc, platform.machine)
    patchelf = TOOLS / "patchelf/bin/patchelf"
    _run("cp", "-L", home / f"bin/python{_PYTHON}", python)
    _run(patchelf, "--set-interpreter", toolchains.loader(platform.glibc, platform.machine), python)
    # A library with a search path of its own would otherwise get this machine's copy of this.
    _run(patchelf, "--add-needed", "librt.so.1", python)
    _run(patchelf, "--force-rpath", "--set-rpath", f"{libraries}:{home}/lib", python)
    return python


def _make_compilers(platform: Platform) -> Path:
    """Returns a folder with a `cc` and a `c++` that build for the platform."""
    folder = _SCRATCH / platform.name
    folder.mkdir(parents=True, exist_ok=True)
    flags = toolchains.flags_to_start_under(platform.glibc, platform.machine)
    for name, real_name in (("cc", "gcc"), ("c++", "g++")):
        command = shlex.join([str(toolchains.compiler(real_name, platform.machine)), *flags])
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def _launcher(platform: Platform) -> list[str]:
    """Returns the start of a command inside which the platform's programs run as any other does."""
    if platform.machine == THIS_MACHINE:
        return []
    qemu = TOOLS / "qemu-user/usr/bin/qemu-aarch64"
    # onnxruntime reads this file as it is imported, and crashes on an x86 processor's.
    cpuinfo = _SCRATCH / "cpuinfo"
    cpuinfo.write_text("".join(map(_ARM_CORE.format, range(os.cpu_count() or 1))))
    script = (
        f"mount --bind {shlex.quote(str(cpuinfo))} /proc/cpuinfo && "
        "mount -t binfmt_misc none /proc/sys/fs/binfmt_misc && "
        'printf %s "$0" >/proc/sys/fs/binfmt_misc/register && exec "$@"'
    )
    rule = f":arm:M::{_ARM_MAGIC}:{_ARM_MASK}:{qemu}:F"
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, rule]


def _environment(platform: Platform) -> dict[str, str]:
    environment = os.environ | {"PATH": f"{_make_compilers(platform)}:{os.environ['PATH']}"}
    if platform.machine != THIS_MACHINE:
        # With these, `leakhunt allocators install` fetches Debian's packages for Arm.
        # The namespace has only one user, so apt has no other to download as.
        settings = _SCRATCH / "apt.conf"
        settings.write_text(
            'APT::Architecture "arm64"; APT::Architectures { "arm64"; }; APT::Sandbox::User "root";'
        )
        environment |= {"APT_CONFIG": str(settings), "LEAKHUNT_CACHE": str(_SCRATCH / "cache")}
    return environment


def _check(platform: Platform, pytest_arguments: list[str]) -> bool:
    # -P keeps the checkout off the path, so that the tests import the wheel.
    python = [*_launcher(platform), str(_make_python(platform)), "-P"]
    environment = _environment(platform)
    question = "import platform as p; print(p.machine(), p.libc_ver()[1], sep='-')"
    if subprocess.check_output([*python, "-c", question], text=True).strip() != platform.name:
        sys.exit(f"The interpreter for {platform.name} starts on another platform.")
    left_out = _NEVER + _NOT_EMULATED * (platform.machine != THIS_MACHINE)
    if platform.glibc == OLDEST_GLIBC:
        # Debian's allocators are built for a later one, and this one does not say what it holds.
        left_out += [*_DEBIANS_ALLOCATORS, "test_an_allocator_says_what_it_holds"]
    else:
        _run(*python, "-m", "leakhunt", "allocators", "install", environment=environment)
    selection = " and ".join(f"not {name}" for name in left_out)
    pytest = [*python, "-m", "pytest", "-q", "-n", "2"]
    commands = [[*pytest, "-k", selection, *_TESTS]]
    if platform.glibc == OLDEST_GLIBC:
        # pyarrow has a search path of its own, which hides the interpreter's libstdc++ from it.
        path = f"LD_LIBRARY_PATH={TOOLS}/python-{platform.machine}/lib"
        commands.insert(0, ["env", path, *pytest, "-m", "", *_POOL_TESTS])
    runs = [
        subprocess.run([*each, *pytest_arguments], cwd=ROOT, env=environment, check=False)
        for each in commands
    ]
    return not any(each.returncode for each in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--only", action="append", choices=[each.name for each in PLATFORMS])
    options, pytest_arguments = parser.parse_known_args()
    if THIS_MACHINE != "x86_64":
        sys.exit("This check needs an x86-64 machine. On Arm, `make test` runs the tests natively.")
    platforms = [each for each in PLATFORMS if not options.only or each.name in options.only]
    for machine in sorted({each.machine for each in platforms}):
        _install_wheel(machine)
    lines = []
    for platform in platforms:
        print(f"== {platform.name}", flush=True)
        began = time.monotonic()
        outcome = "passed" if _check(platform, pytest_arguments) else "FAILED"
        lines.append(f"{platform.name}: {outcome} in {time.monotonic() - began:.0f} s")
    print(*lines, sep="\n")
    sys.exit(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
