"""Each function that the probe wraps gives the same result and errno as it does without it."""

import collections
import os
import platform
import re
import subprocess
from pathlib import Path

import psutil
import pytest
import toolchains
from build_probe import compile_probe
from elftools.elf.elffile import ELFFile
from passive_probe import run_probed

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch import preload as preload_module
from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run

SOURCES = Path(__file__).with_name("wrapped_calls")
FLAGS = ["-fno-builtin", "-Wall", "-Werror", "-D_GNU_SOURCE", "-pthread"]


def build_program(output, *flags, compiler="c++"):
    sources = sorted(SOURCES.glob("*.cpp"))
    subprocess.run(
        [compiler, "-std=c++17", *FLAGS, *flags, *sources, "-o", output, "-ldl", "-lrt"], check=True
    )
    return output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_program(tmp_path_factory.mktemp("wrapped") / "calls")


def start_bare(command, allocator, environment):
    library = find_allocator(allocator).library
    preload = f"{library or ''} {environment.get('LD_PRELOAD', '')}"
    subprocess.run(command, env=os.environ | environment | {"LD_PRELOAD": preload}, check=False)


def start_as_a_soak_does(command, allocator, environment):
    with run_probed(command, allocator, environment) as (_, root):
        assert root.tables.header("samples_taken") > 300


def start_under_run(command, allocator, environment):
    out = Path(command[1]).with_suffix(".run")
    outcome = run(
        RunOptions(
            command=tuple(command), allocators=(allocator,), environment=environment, out=out
        )
    )
    assert max(each.samples_taken for each in outcome.run.recordings) > 300


@pytest.fixture
def compare_calls(tmp_path):
    """Returns the lines of the program's report, which must not depend on the probe."""

    def calls(start, program, allocator, environment):
        folder = tmp_path / start.__name__
        folder.mkdir()
        start([str(program), str(folder), allocator], allocator, environment)
        # Where something lies just above the heap, as under qemu, glibc fails to extend it, maps
        # the block instead, and leaves ENOMEM behind. That differs from one start to the next.
        report = (folder / "calls.txt").read_text()
        return report.replace("a block, errno 12\n", "a block, errno 4242\n").splitlines()

    def compare(program, allocator="system", **environment):
        environment |= {
            "_LEAKHUNT_STACK_EVERY": "1",
            "TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(2**63 - 1),
        }
        bare = calls(start_bare, program, allocator, environment)
        assert bare[-1] == "finished"
        assert calls(start_as_a_soak_does, program, allocator, environment) == bare
        assert calls(start_under_run, program, allocator, environment) == bare
        return bare

    return compare


def test_under_each_allocator(compare_calls, program, allocator):
    lines = compare_calls(program, allocator)
    assert f"gnu_get_libc_version(): {platform.libc_ver()[1]}, errno 4242" in lines
    assert any(line.startswith("realpath(path, nullptr): here/file") for line in lines)


def test_a_programs_own_operators_are_still_called(compare_calls, tmp_path):
    lines = compare_calls(build_program(tmp_path / "calls", "-DREPLACED"))
    assert any("nothrow" in line and "after 2 own calls" in line for line in lines)


def test_a_users_own_preload_still_sees_the_calls(compare_calls, program, tmp_path):
    library = tmp_path / "libwrappers.so"
    # It is linked to libc alone. The program starts this machine's shell, which loads it too, and
    # cannot load the libpthread or libdl of another glibc.
    flags = [each for each in FLAGS if each != "-pthread"]
    subprocess.run(
        ["cc", *flags, "-shared", "-fPIC", SOURCES / "own_wrappers.c", "-o", library], check=True
    )
    lines = compare_calls(program, LD_PRELOAD=str(library))
    seen = {line.split()[-1] for line in lines if line.startswith("the user's library")}
    assert seen == {"mmap", "mmap64", "munmap", "mremap", "realpath", "_exit"}


def test_under_the_oldest_glibc(compare_calls, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(toolchains.compiler("gcc")))
    compile_probe(tmp_path / "probe.so", ["-Werror"])
    monkeypatch.setattr(preload_module, "PROBE_LIBRARY", tmp_path / "probe.so")
    flags, compiler = toolchains.flags_to_start_under("2.28"), toolchains.compiler("g++")
    lines = compare_calls(build_program(tmp_path / "calls", *flags, compiler=compiler))
    assert "gnu_get_libc_version(): 2.28, errno 4242" in lines


def dynamic_symbols(path):
    with open(path, "rb") as file:
        return list(ELFFile(file).get_section_by_name(".dynsym").iter_symbols())


def defined_functions(path):
    return [
        symbol
        for symbol in dynamic_symbols(path)
        if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["type"] == "STT_FUNC"
    ]


def wrapped_functions():
    names = {symbol.name for symbol in defined_functions(preload_module.PROBE_LIBRARY)}
    return {name for name in names if not name.startswith("leakhunt_")}


def test_the_program_calls_every_wrapped_function(program):
    called = {each.name for each in dynamic_symbols(program) if each["st_shndx"] == "SHN_UNDEF"}
    assert len(wrapped_functions()) > 80
    assert wrapped_functions() <= called


def test_no_other_wrapped_function_has_versions_that_differ():
    """One that has must name its version, as the hook of realpath does."""
    addresses = collections.defaultdict(set)
    for mapping in psutil.Process().memory_maps():
        if re.search(r"/lib(c|pthread|dl|rt)[.-]", mapping.path):
            for symbol in defined_functions(mapping.path):
                addresses[symbol.name, mapping.path].add(symbol["st_value"])
    ambiguous = {name for (name, _), each in addresses.items() if len(each) > 1}
    assert ambiguous & wrapped_functions() == (
        {"realpath"} if platform.machine() == "x86_64" else set()
    )
