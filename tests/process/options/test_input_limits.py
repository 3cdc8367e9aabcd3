"""Each limit is the one that docs/limits.md states, and what happens past it is too."""

import functools
import os
import re
import resource
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from places import ROOT
from scripted import record, ring

from leakhunt._internal import user_files
from leakhunt._internal.agent import scenario as scenario_module
from leakhunt._internal.cli.main import command_line
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate import budgets
from leakhunt._internal.judge.thresholds import Workers
from leakhunt._internal.launch import interpreter, output, spool
from leakhunt._internal.options import bodies, compare, headers, requirements, traffic
from leakhunt._internal.options.soak import MOST_REPEATS, MOST_THREADS, RunOptions
from leakhunt._internal.session import families, inspection, monitored, verdicts
from leakhunt._internal.store import consistency
from leakhunt._internal.verdict.process import judge
from leakhunt._internal.workflows.cells import files
from leakhunt._internal.workflows.gate import plan
from leakhunt._internal.workflows.loading import djl, scenarios
from leakhunt._internal.workflows.run import run as run_command
from leakhunt._internal.workflows.starting.small_model import write_small_model
from leakhunt._internal.workloads import attached
from leakhunt._internal.workloads.monitored import MOST_PROCESSES

GIB = 1 << 30


@functools.cache
def ready_made(name):
    return runpy.run_path(str(ROOT / f"scenarios/{name}.py"))


def in_probe(name):
    sources = "".join(path.read_text() for path in ROOT.glob("allocators/probe/**/*.[ch]"))
    ((number, shift),) = re.findall(rf"\b{name} = (\d+)(?: << (\d+))?", sources)
    return int(number) << int(shift or 0)


def numbers_in(text):
    found = re.findall(r"(\d[\d,]*)(?<!,)( [MG]iB)?", text)
    units = {"": 1, " MiB": 1 << 20, " GiB": GIB}
    return [int(number.replace(",", "")) * units[unit] for number, unit in found]


def test_the_page_has_the_numbers_of_the_code():
    page = (ROOT / "docs/limits.md").read_text()
    rows = re.findall(r"(?m)^\| (.*?) \| (.*?) \|.*\n(?!\|-)", page.partition("## Input")[2])
    onnx, texts = ready_made("onnx_model"), ready_made("text_embedding")
    assert onnx["MOST_BYTES"] == texts["MOST_MODEL_BYTES"] == scenarios.MOST_MODEL_BYTES
    assert {subject: numbers_in(limit) for subject, limit in rows} == {
        "A plan, suppressions, tunings or `serving.properties`": [user_files.MOST_TYPED_BYTES],
        "A scenario or a DJL handler": [scenario_module.MOST_SOURCE_BYTES],
        "A requirements file": [requirements.MOST_REQUIREMENTS_BYTES],
        "A baseline's `result.json`": [user_files.MOST_GENERATED_BYTES],
        "A file of a run folder": [
            user_files.MOST_GENERATED_BYTES,
            consistency._MOST_READINGS,
            consistency._DEEPEST_STACK,
        ],
        "Requests, from all `--input` and `--requests` files and their bodies' files": [
            bodies.MOST_BYTES,
            bodies.MOST_REQUESTS,
        ],
        "An ONNX model": [scenarios.MOST_MODEL_BYTES],
        "A model's arrays": [onnx["MOST_BYTES"], onnx["MOST_SHAPES"]],
        "Texts": [texts["MOST_TEXT_BYTES"]],
        "An image": [ready_made("image_classification")["MOST_IMAGE_BYTES"]],
        "A WebAssembly module": [ready_made("wasm_compile")["MOST_MODULE_BYTES"]],
        "Cells of a plan": [plan.MOST_CELLS],
        "Suppression rules": [budgets.MOST_RULES],
        "A DJL batch": [djl._LARGEST_BATCH],
        "`--threads`": [MOST_THREADS],
        "`--repeat`": [MOST_REPEATS],
        "`--pairs`": [compare._MOST_PAIRS],
        "`--concurrency`": [traffic._MOST_CONCURRENCY],
        "`--header`, and the headers of a recorded request": [headers._MOST_HEADERS],
        "Stack depth": [in_probe(f"{kind}_DEPTH") for kind in ("NATIVE", "PYTHON", "JAVA")],
        "Threads with counters of their own": [in_probe("THREAD_SLOTS") - 1],
        "Live samples": [in_probe("SAMPLE_CAPACITY")],
        "Sites": [in_probe("SITE_CAPACITY")],
        "Private pools": [in_probe("POOL_CAPACITY") - 1, in_probe("NAME_BYTES") - 1],
        "Java objects that await a collection as samples": [in_probe("WAITING_CAPACITY")],
        "Mappings": [in_probe("MAPPING_CAPACITY")],
        "Arenas of small Python objects, of a MiB each": [in_probe("ARENA_CAPACITY")],
        "Files in a tmpfs, memfds and System V segments": [
            in_probe("SHM_CAPACITY"),
            in_probe("SHM_PATH_BYTES") - 1,
        ],
        "Libraries": [in_probe("MODULE_CAPACITY")],
        "Stages that a process names": [
            in_probe("STAGE_CAPACITY") - in_probe("FIRST_NAMED_STAGE"),
            in_probe("STAGE_NAME_BYTES") - 1,
        ],
        "Routes that a framework names": [
            in_probe("ROUTE_CAPACITY") - 2,
            in_probe("ROUTE_NAME_BYTES") - 1,
        ],
        "Sites whose holders are looked for": [inspection._MOST_SITES],
        "A workload's output": [output._KEPT_BYTES],
        "Kinds of process in one tree": [families._MOST_FAMILIES],
        "Ended processes that are stored": [families.MOST_KEPT],
        "Recycled workers in one verdict": [Workers.MOST_TOGETHER],
        "Processes under `attach`": [attached.MOST_WATCHED],
        "Processes under `monitor`": [MOST_PROCESSES],
        "Checkpoints under `monitor`": [monitored._MOST_CHECKPOINTS],
        "Leaks in a monitor's record": [verdicts._MOST_LOGGED_LEAKS],
        "A file or folder that is sent to a Dask worker": [
            files.MOST_SENT_BYTES,
            files.MOST_SENT_FILES,
        ],
    }
    for words in (
        "CPython {}.{} to {}.{}".format(*interpreter.OLDEST, *interpreter.NEWEST),
        f"{spool._NEEDED_BYTES >> 20} MiB free",
        f"within {user_files._WRITER_SECONDS:g} s, and end within {user_files._PIPE_SECONDS:g} s",
    ):
        assert words in page


def sparse(path):
    path.touch()
    os.truncate(path, 10 * 10**9)


NOT_FILES = [sparse, os.mkfifo, Path.mkdir, lambda path: path.symlink_to("/dev/zero")]
not_files = pytest.mark.parametrize("make", NOT_FILES, ids=["sparse", "fifo", "folder", "zero"])


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A reader without a bound fails here for want of memory, and the machine is spared."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_files, "_WRITER_SECONDS", 0.01)
    for name in ("a.py", "model.py"):
        Path(name).write_text("def step(state, i): pass")
    Path("request.txt").write_text("a text")
    before = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 4 * GIB, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def refusal(*arguments):
    with pytest.raises(UsageError) as refused:
        command_line(list(arguments), standalone_mode=False)
    return str(refused.value)


@not_files
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("x.py", "soak x.py --param a=1"),
        ("x.onnx", "soak x.onnx"),
        ("x.so", "soak a.py --allocator ./x.so"),
        ("x.toml", "gate x.toml"),
        ("x.supp", "gate a.py --suppressions x.supp"),
        ("x.json", "gate a.py --baseline x.json"),
        ("x.jsonl", "soak . --input x.jsonl"),
        ("serving.properties", "soak . --input request.txt"),
        ("x.txt", "bisect a.py --package a --good 1 --bad 2 -r x.txt"),
        ("tunings.toml", "soak a.py --allocator mine"),
    ],
)
def test_what_is_no_file_of_its_kind_is_refused(monkeypatch, make, name, command):
    make(Path(name))
    if name == "tunings.toml":
        monkeypatch.setenv("LEAKHUNT_TUNINGS", name)
    assert name in refusal(*command.split())


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    write_small_model(folder := tmp_path_factory.mktemp("model"))
    return str(folder / "onnx/model.onnx")


@not_files
@pytest.mark.parametrize(
    ("scenario", "parameter", "name"),
    [
        ("text_embedding", "texts", "x.txt"),
        ("onnx_model", "model", "x.onnx"),
        ("onnx_model", "inputs", "x.npz"),
        ("wasm_compile", "module", "x.wasm"),
        ("image_classification", "images", "x/x.png"),
    ],
)
def test_so_it_is_by_a_ready_made_scenario(
    small_model, project, monkeypatch, make, scenario, parameter, name
):
    Path(name).parent.mkdir(exist_ok=True)
    make(Path(name))
    parameters, given = ready_made(scenario)["PARAMS"], name.partition("/")[0]
    monkeypatch.setitem(parameters, "model", small_model)
    monkeypatch.setitem(parameters, parameter, given)
    with pytest.raises(SystemExit, match=rf"\b{given}\b"):
        ready_made(scenario)["setup"]()


def test_arrays_are_measured_unpacked(small_model, project, monkeypatch):
    with zipfile.ZipFile("x.npz", "w") as file:
        file.writestr("input_ids.npy", b"")
        file.filelist[0].file_size = 3 * GIB  # as its directory will state it
    for name, value in (("model", small_model), ("inputs", "x.npz")):
        monkeypatch.setitem(ready_made("onnx_model")["PARAMS"], name, value)
    with pytest.raises(SystemExit, match="more than 2 GiB of arrays"):
        ready_made("onnx_model")["setup"]()


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("sleep 0.1; echo leak:a", "^leak:a\n$"),
        ("yes", "larger than 1 MiB"),
        ("sleep 30", "did not end"),
    ],
)
def test_a_pipe_is_read_within_bounds(project, monkeypatch, script, outcome):
    monkeypatch.setattr(user_files, "_PIPE_SECONDS", 0.1 if script == "sleep 30" else 60)
    with subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE) as writer:
        try:
            text = user_files.read_text(Path(f"/dev/fd/{writer.stdout.fileno()}"), 1 << 20)
        except UsageError as error:
            text = str(error)
        writer.kill()
    assert re.search(outcome, text)


def test_one_too_many(project, free_port):
    Path("long.toml").write_text('[[scenarios]]\nscenario = "a.py"\n' * 1001)
    entries = ",\n".join(f'{{scenario = "a.py", name = "{n}"}}' for n in range(501))
    Path("wide.toml").write_text(f'allocators = ["system", "jemalloc"]\nscenarios = [{entries}]')
    Path("x.supp").write_text("leak:a\n" * 10_001)
    driven = f"run --url http://127.0.0.1:{free_port}/"
    for command, words in {
        "gate long.toml": "long.toml:1: It has more than 1,000 cells",
        "gate wide.toml": "wide.toml:2: It has more than 1,000 cells",
        "gate a.py --suppressions x.supp": "x.supp:10001: There are more than 10,000 rules",
        "soak a.py --threads 1025": "Give 1 to 1024",
        "soak a.py --repeat 101": "Give 1 to 100",
        "compare a.py model.py --pairs 1001": "to 1000",
        f"{driven} --concurrency 513 -- absent": "Give 1 to 512",
        f"{driven} {'--header A:b ' * 91} -- absent": "Give up to 90",
    }.items():
        assert words in refusal(*command.split())


def test_a_deep_stack_keeps_its_innermost_frames(soak):
    source = """
        def descend(depth):
            if depth:
                return sum(map(descend, [depth - 1]))  # through native code, too
            faults.allocate(64, 0)
            return 0
        def step(state, i): descend(200)
    """
    (finding,) = soak(source, iterations=1500).findings
    assert (finding.place.line, finding.per_iteration) == (5, pytest.approx(64, rel=0.1))
    assert sum(frame.function == "descend" for frame in finding.stack) == in_probe("PYTHON_DEPTH")


def test_more_stages_and_kinds_of_process_than_are_kept(write_scenario, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_MOST_FAMILIES", 3)  # hundreds would take half a minute
    monkeypatch.setattr(families, "MOST_KEPT", 1)
    source = """
        import subprocess, leakhunt
        names = [chr(97 + n % 26) * (1 + n // 26) for n in range(70)]
        for name in names[:6]:
            subprocess.run(["sh", "-c", "sleep 0.3; true", name])
        for i in range(300):
            leakhunt.mark()
            for name in ["long" * 20, *names]:
                leakhunt.mark(name)
            faults.allocate(6400, 0)
    """
    command = (sys.executable, str(write_scenario(source)))
    outcome = run_command(RunOptions(command=command, out=tmp_path / "out"))
    run = outcome.result.runs[0]
    assert (run.findings[0].place.line, run.findings[0].stage) == (10, None)
    stages = {each.stage for each in run.latency} - {"step"}
    assert (len(stages), max(map(len, stages))) == (56, 63)
    assert outcome.run.manifest.launches[0].too_brief["others"]


def test_a_process_that_waited_long_for_its_first_checkpoint_is_judged():
    """As some of a hundred do, when they start at once."""
    recording = record(12_000, ring(12_000, 3000))
    recording.history.iteration = [4000 + each for each in recording.history.iteration]
    assert judge(recording).verdict in ("clean", "bounded")
