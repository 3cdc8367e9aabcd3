"""Runs other projects' tests bare and under `leakhunt run`, and checks that no outcome differs.

A stack is taken for at least one allocation in `--stack-every`, in every process and from its
start. That is denser than leakhunt ever traces by itself.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import click

HERE = Path(__file__).resolve().parent
TOOLS = HERE.parent / ".tools"
LIBRARIES_PYTHON = str(TOOLS / "suites/bin/python")
DEADLINE_SECONDS = 2400
CPYTHON_TESTS = {
    "threading": "test_threading test_thread test_threading_local test_faulthandler",
    "subprocess": "test_subprocess test_fork1 test_posix",
    "multiprocessing": "test_multiprocessing_fork test_multiprocessing_spawn",
    "mmap": "test_mmap",
    "ctypes": "test_ctypes",
    "asyncio": "test_asyncio",
    "gc": "test_gc test_weakref test_finalization",
}
NUMPY_TESTS = "multiarray numeric umath dtype indexing nditer mem_policy multithreading stringdtype"
_SHOWN = 20

Outcomes = dict[str, str]


class Suite(NamedTuple):
    command: list[str]  # the file for its outcomes is added to the end
    read: Callable[[Path], Outcomes]
    is_steady: bool = False  # it repeats the same work, so a leak would be a false alarm


def read_junit(path: Path) -> Outcomes:
    outcomes: Outcomes = {}
    for case in ElementTree.parse(path).iter("testcase"):
        kinds = {each.tag for each in case} & {"failure", "error", "skipped"}
        name = f"{case.get('classname', '')} {case.get('name')}".strip()
        outcomes[name] = " ".join(sorted(kinds)) or "passed"
    return outcomes


def read_digests(path: Path) -> Outcomes:
    return {f"round {i}": digest for i, digest in map(json.loads, path.read_text().splitlines())}


def all_suites(cpython: str) -> dict[str, Suite]:
    suites = {
        name: Suite([cpython, "-m", "test", *tests.split(), "--junit-xml"], read_junit)
        for name, tests in CPYTHON_TESTS.items()
    }
    modules = [f"numpy._core.tests.test_{name}" for name in NUMPY_TESTS.split()]
    pytest = [LIBRARIES_PYTHON, "-m", "pytest", "-q", "-m", "not slow", "--pyargs"]
    suites["numpy"] = Suite([*pytest, *modules, "--junitxml"], read_junit)
    for name in ("torch", "onnxruntime", "pyarrow", "polars"):
        command = [LIBRARIES_PYTHON, str(HERE / "library_workloads.py"), name]
        suites[name] = Suite(command, read_digests, is_steady=True)
    return suites


def outcomes_of(suite: Suite, wrapper: list[str], folder: Path) -> tuple[Outcomes, float]:
    folder.mkdir(parents=True)
    began = time.monotonic()
    with (folder / "log").open("w") as log:
        subprocess.run(
            [*wrapper, *suite.command, folder / "outcomes"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            timeout=DEADLINE_SECONDS,
            check=False,
        )
    has_ended_well = (folder / "outcomes").exists()
    return suite.read(folder / "outcomes") if has_ended_well else {}, time.monotonic() - began


def is_undisturbed(name: str, suite: Suite, allocators: tuple[str, ...], folder: Path) -> bool:
    bare, bare_seconds = outcomes_of(suite, [], folder / "bare")
    failed = sum(each in ("failure", "error") for each in bare.values())
    click.echo(f"{name}: {len(bare):,} outcomes bare, {failed} failed, in {bare_seconds:.0f} s")
    has_passed = bool(bare)
    for allocator in allocators:
        wrapper = [sys.executable, "-m", "leakhunt", "run", "--allocator", allocator]
        traced, seconds = outcomes_of(suite, [*wrapper, "--out", "run", "--"], folder / allocator)
        result = json.loads((folder / allocator / "run/result.json").read_text())
        differing = sorted(each for each in bare | traced if bare.get(each) != traced.get(each))
        click.echo(f"  {allocator}: {len(differing)} differ, {result['verdict']}, {seconds:.0f} s")
        for each in differing[:_SHOWN]:
            click.echo(f"    {each}: {bare.get(each)}, and then {traced.get(each)}")
        has_passed &= not differing and not (suite.is_steady and result["verdict"] == "leak")
    return has_passed


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(all_suites(""))))
@click.option(
    "--cpython", default=str(TOOLS / "python3.13"), help="One that has the `test` package."
)
@click.option("--allocator", "allocators", multiple=True, default=["system"])
@click.option("--stack-every", default=32)
def main(
    names: tuple[str, ...], cpython: str, allocators: tuple[str, ...], stack_every: int
) -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", _LEAKHUNT_STACK_EVERY=str(stack_every))
    suites = all_suites(os.path.realpath(cpython))
    scratch = Path(tempfile.mkdtemp(prefix="leakhunt-suites-"))
    click.echo(f"Logs and runs are kept in {scratch}")
    disturbed = [
        name
        for name in names or suites
        if not is_undisturbed(name, suites[name], allocators, scratch / name)
    ]
    sys.exit(f"Not as when bare: {', '.join(disturbed)}" if disturbed else 0)


if __name__ == "__main__":
    main()
