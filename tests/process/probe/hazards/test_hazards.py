"""Each failure in hazard_catalogue.py is provoked, with a stack taken at every allocation.

Hazards share a process, and a failure names the one at fault. With HAZARD_ROUNDS set, each gets a
process of its own, for that many rounds, but in a live service they still share one.
"""

import ctypes.util
import importlib.util
import os
import sys
from pathlib import Path

import hazard_catalogue as catalogue
import live_hazards
import pytest
from build_probe import compile_probe
from embedding_model import save_embedding_model
from framework_environments import python_with
from get_pythons import VERSIONS, link_for
from long_cases import each_allocator, each_python, long_except
from places import PROGRAMS

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch import preload
from leakhunt._internal.options.soak import RunOptions, SoakOptions
from leakhunt._internal.store.folder import load_run
from leakhunt._internal.workflows.run import run
from leakhunt._internal.workflows.soak import soak as run_soak

WORKLOAD = str(Path(__file__).with_name("workload.py"))
ROUNDS = int(os.environ.get("HAZARD_ROUNDS", "16"))
POISONED = {
    "MALLOC_PERTURB_": "165",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    "PYTHONMALLOC": "malloc",
}

in_both_modes = pytest.mark.parametrize("mode", ["soak", "run"])
in_live_modes = pytest.mark.parametrize("mode", ["attach", "monitor"])


def each_of(*hazards):
    if "HAZARD_ROUNDS" not in os.environ:
        return pytest.mark.parametrize("hazards", [hazards], ids=["together"])
    return pytest.mark.parametrize(
        "hazards", [[each] for each in hazards], ids=[each.name for each in hazards]
    )


def libunwind():
    library = ctypes.util.find_library("unwind")
    assert library, "These tests need libunwind. Run: make test-tools"
    return library


def leaks_at(recording, function):
    """How many of the loop's blocks survive from that function, for each kind of memory."""
    leaks = {}
    for site in recording.sites:
        if any(function in recording.frames[index].function for index in site.stack):
            survivors = zip(site.survivors.iteration, site.survivors.weight, strict=True)
            count = sum(weight for iteration, weight in survivors if iteration >= 0)
            leaks[site.kind] = leaks.get(site.kind, 0) + count
    return {kind: count for kind, count in leaks.items() if count}


def needs_loaders_lock():
    """Where it does, a block gets no stack while the program holds that lock."""
    uses_libgcc = preload.PROBE_LIBRARY.name == "with-libgcc.so"
    return uses_libgcc or not hasattr(ctypes.CDLL(None), "_dl_find_object")


def check_witnesses(recording, hazards):
    excused = {"leak_while_libraries_are_listed"} if needs_loaders_lock() else set()
    for hazard in hazards:
        for witness in set(hazard.witnesses) - excused:
            leaks = leaks_at(recording, witness)
            assert sum(leaks.values()) >= ROUNDS / 2, f"no stacks from {witness}, in {hazard}"
            # An allocator's own mappings hold blocks that are already counted.
            assert not {"native", "mmap"} <= leaks.keys(), hazard
    assert "thread" not in leaks_at(recording, "end_threads_by_unwinding")
    for in_a_child in ("leak_in_child", "leak_in_child_handler"):
        assert not leaks_at(recording, in_a_child), "a child wrote to its parent's tables"


def output_of(outcome):
    return "".join(log.read_text(errors="replace") for log in outcome.folder.rglob("output*.log"))


@pytest.fixture
def environment(hazard_folder, tmp_path):
    return {
        "_LEAKHUNT_STACK_EVERY": "1",
        "HAZARD_FOLDER": str(hazard_folder),
        "HAZARD_ROUNDS": str(ROUNDS),
        "HAZARD_TRAIL": str(tmp_path / "trail"),
        "LD_PRELOAD": str(hazard_folder / "libearly.so"),
        "PYTHONWARNINGS": "ignore::DeprecationWarning",  # it does fork beside threads
        "TCMALLOC_LARGE_ALLOC_REPORT_THRESHOLD": str(1 << 62),
    }


@pytest.fixture
def provoke(environment, tmp_path):
    """The process must end as it would by itself, print nothing, and leave each witness's stack."""

    def provoke_them(mode, hazards, allocator="system", python=sys.executable, status=0, **more):
        options = {
            "allocators": (allocator,),
            "environment": environment | {"HAZARDS": " ".join(h.name for h in hazards)} | more,
            "out": tmp_path / "out",
        }
        if mode == "soak":
            outcome = run_soak(
                SoakOptions(scenario=WORKLOAD, python=str(python), iterations=ROUNDS, **options)
            )
            ending = outcome.run.recordings[0].journal[-1].text
            pid = outcome.run.recordings[0].pid
        else:
            outcome = run(RunOptions(command=(str(python), WORKLOAD), logs_output=True, **options))
            (launch,) = outcome.run.manifest.launches
            ending, pid = f"exited with status {launch.exit_status}", launch.pid
        # Under emulation, the emulator is listed too, as a program that the probe is not in.
        (recording,) = (it for it in outcome.run.recordings if it.pid == pid and it.sites)
        last = (tmp_path / "trail").read_text().strip()
        where = f"in {next((each for each in hazards if each.name == last), last)}"
        assert ending.endswith(f" with status {status}"), f"{ending}, {where}\n{output_of(outcome)}"
        assert not output_of(outcome), where
        assert status or not recording.failure, where
        # The verdict may rest on a snapshot from before the exit, which has only some rounds.
        stored = (it for it in load_run(outcome.folder).recordings if it.pid == pid and it.sites)
        check_witnesses(max(stored, key=lambda it: it.history.iteration[-1:]), hazards)

    return provoke_them


def as_under_attach(hazards, allocator):
    # The allocator started long before the probe came. With no probe, mimalloc ends a process in
    # which `new` fails.
    absent = [
        "dlsym_during_allocator_startup",
        *["traced_program_throws"] * (allocator == "mimalloc"),
    ]
    # These libraries allocate as they are loaded, before the probe has redirected their calls.
    unseen = ["dlopen_races_tracing", "library_already_unloaded"]
    return [
        each._replace(witnesses=()) if each.name in unseen else each
        for each in hazards
        if each.name not in absent
    ]


@pytest.fixture
def provoke_live(environment, tmp_path):
    """The probe also comes, and under `attach` goes, in the midst of the hazards."""

    def provoke_them(mode, hazards, allocator="system", python=sys.executable, status=0, **more):
        if mode == "attach":
            hazards = as_under_attach(hazards, allocator)
        names = " ".join(each.name for each in hazards)
        variables = os.environ | environment | {"HAZARDS": names} | more
        if library := find_allocator(allocator).library:
            variables["LD_PRELOAD"] = f"{library} {variables['LD_PRELOAD']}"
        ending = getattr(live_hazards, mode)(
            [python, WORKLOAD, "serve"], variables, ROUNDS, tmp_path
        )
        last = (tmp_path / "trail").read_text().strip()
        assert (ending.status, ending.errors) == (status, ""), f"in {last}"
        check_witnesses(ending.recording, hazards)

    return provoke_them


OF_EVERY_KIND = (
    *catalogue.OF_THE_LOADER,
    catalogue.DYNAMIC_TLS,
    *catalogue.OF_THREADS,
    *catalogue.OF_EXCEPTIONS,
    catalogue.CUSTOM_STACKS,
    *catalogue.OF_THE_INTERPRETER,
    catalogue.GREENLET,
    catalogue.SHUTDOWN,
)


@in_both_modes
@each_of(*OF_EVERY_KIND)
def test_under_each_allocator(provoke, mode, hazards, allocator):
    provoke(mode, hazards, allocator)


@in_live_modes
@pytest.mark.parametrize(
    "allocator", long_except(["system", "jemalloc", "mimalloc", "tcmalloc"], "system")
)
def test_in_a_live_service(provoke_live, mode, allocator):
    provoke_live(mode, OF_EVERY_KIND, allocator)


@pytest.mark.long
@in_live_modes
@each_python
def test_in_a_live_service_of_each_python(provoke_live, mode, version):
    provoke_live(
        mode, [*catalogue.OF_THE_INTERPRETER, catalogue.DYNAMIC_TLS], python=link_for(version)
    )


@pytest.mark.long
@in_live_modes
@each_python
def test_a_live_services_shutdown_with_freed_memory_poisoned(provoke_live, mode, version):
    provoke_live(mode, [catalogue.SHUTDOWN], python=link_for(version), **POISONED)


@pytest.mark.long
@in_live_modes
def test_in_a_live_service_beside_other_tools(provoke_live, mode):
    provoke_live(mode, [catalogue.LIBUNWIND, catalogue.COVERAGE], LD_PRELOAD=libunwind())


@pytest.mark.long
@in_live_modes
@pytest.mark.parametrize("way", ["exit", "exit on a thread without the GIL", "Py_Exit", "_exit"])
def test_a_live_services_hard_exit(provoke_live, mode, way):
    provoke_live(mode, [catalogue.HARD_EXIT], status=7, HAZARD_EXIT=way)


@in_both_modes
@pytest.mark.parametrize("version", VERSIONS)
@each_of(*catalogue.OF_THE_INTERPRETER, catalogue.DYNAMIC_TLS)
def test_in_each_python(provoke, mode, hazards, version):
    provoke(mode, hazards, python=link_for(version))


@in_both_modes
@each_python
def test_shutdown_with_freed_memory_poisoned(provoke, mode, version):
    provoke(mode, [catalogue.SHUTDOWN], python=link_for(version), **POISONED)


@in_both_modes
@each_allocator
@each_of(catalogue.LIBUNWIND, catalogue.COVERAGE)
def test_beside_other_tools(provoke, mode, hazards, allocator):
    """Sampling is as usual, or importing coverage would make some ten thousand stacks."""
    provoke(mode, hazards, allocator, LD_PRELOAD=libunwind(), _LEAKHUNT_STACK_EVERY="0")


@in_both_modes
@pytest.mark.parametrize(
    ("allocator", "way"),
    [
        ("system", "exit"),
        ("jemalloc", "exit on a thread without the GIL"),
        ("mimalloc", "Py_Exit"),
        ("tcmalloc", "_exit"),
    ],
)
def test_a_native_hard_exit(provoke, mode, allocator, way):
    provoke(mode, [catalogue.HARD_EXIT], allocator, status=7, HAZARD_EXIT=way)


@pytest.mark.long
def test_the_unwinder_for_other_processors(provoke, soak, tmp_path, monkeypatch):
    source = "def step(state, i):\n    faults.allocate_with_new(100, 0)"
    usual = soak(source).findings[0].stack
    compile_probe(tmp_path / "with-libgcc.so", ["-DUNWIND_WITH_LIBGCC", "-Werror"])
    monkeypatch.setattr(preload, "PROBE_LIBRARY", tmp_path / "with-libgcc.so")
    assert soak(source).findings[0].stack == usual
    assert len(usual) >= 3
    provoke("soak", [*catalogue.OF_EXCEPTIONS, *catalogue.OF_THE_LOADER])


@each_allocator
@pytest.mark.parametrize(
    "library", long_except(["onnxruntime", "pyarrow", "polars"], "onnxruntime")
)
def test_in_a_librarys_pool(tmp_path, library, allocator):
    """Its hooks meet threads, forks, exceptions, failed calls and pools that are destroyed."""
    is_here = importlib.util.find_spec(library)
    python = sys.executable if is_here else python_with(library)
    rounds, model = max(ROUNDS, 150), save_embedding_model(tmp_path / "model.onnx")
    outcome = run(
        RunOptions(
            command=tuple(map(str, (python, PROGRAMS / "busy_pools.py", library, rounds, model))),
            allocators=(allocator,),
            environment={"_LEAKHUNT_STACK_EVERY": "64", "PYTHONWARNINGS": "ignore"},
            logs_output=True,
            out=tmp_path / "out",
        )
    )
    # onnxruntime does not know the maker of an emulated processor, and says so.
    complaints = [line for line in output_of(outcome).splitlines() if "cpuid_info" not in line]
    assert (outcome.result.commands[0].exit_status, complaints) == (0, [])
    (pool,) = outcome.result.runs[0].pools
    assert pool.live_bytes == pytest.approx(rounds * (64 << 10), rel=0.08)


@pytest.mark.long
@in_live_modes
@each_allocator
def test_in_a_live_jvm(environment, hazard_folder, java_home, tmp_path, mode, allocator):
    command = [java_home / "bin/java", "-XX:+UseSerialGC", "-XX:-CreateCoredumpOnCrash"]
    command += [f"-XX:ErrorFile={tmp_path}/crash.log", "-cp", hazard_folder, "Hazards"]
    command += [hazard_folder / "libjni.so", "serve", catalogue.DYNAMIC_TLS.name]
    preloads = f"{find_allocator(allocator).library or ''} {libunwind()}"
    variables = os.environ | environment | {"LD_PRELOAD": preloads}
    ending = getattr(live_hazards, mode)(command, variables, ROUNDS, tmp_path)
    assert (ending.status, ending.errors) == (0, "")
    check_witnesses(ending.recording, [*catalogue.OF_THE_JVM, catalogue.DYNAMIC_TLS])


@each_allocator
def test_in_a_jvm(environment, hazard_folder, java_home, tmp_path, allocator):
    """Asking a JVM for its stack uses thread-local data, so that hazard is its own too."""
    command = [java_home / "bin/java", "-XX:+UseSerialGC", "-XX:-CreateCoredumpOnCrash"]
    command += [f"-XX:ErrorFile={tmp_path}/crash.log", "-cp", hazard_folder, "Hazards"]
    command += [hazard_folder / "libjni.so", 3 * ROUNDS, catalogue.DYNAMIC_TLS.name]
    outcome = run(
        RunOptions(
            command=tuple(map(str, command)),
            allocators=(allocator,),
            environment=environment | {"LD_PRELOAD": libunwind()},
            logs_output=True,
            out=tmp_path / "out",
        )
    )
    assert (outcome.result.commands[0].exit_status, output_of(outcome)) == (0, "")
    check_witnesses(outcome.run.recordings[0], [*catalogue.OF_THE_JVM, catalogue.DYNAMIC_TLS])
