"""Shared memory that is left behind is a leak of its own kind, and each clean twin is clean."""

import csv
import io
import json
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from long_cases import long_case
from passive_probe import run_probed

import leakhunt
from leakhunt._internal.judge.shapes.series import exact_total
from leakhunt._internal.model.domains import SHM_CLASS
from leakhunt._internal.model.units import KIB
from leakhunt._internal.store.folder import load_run

SIZE = 64 * KIB
SCENARIO = """\
import ctypes, mmap, os, subprocess, tempfile, time
from multiprocessing import shared_memory
from pathlib import Path

FOLDER, DATA, KEPT = Path({folder!r}), bytes({size}), []
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
LOG = open(FOLDER / "log", "ab", buffering=0)  # opened

def step(state, i):
    path = FOLDER / f"file-{{i}}"
{body}
    time.sleep({pause})

def teardown(state):
    for each in FOLDER.glob("file-*"):
        os.remove(each) if each.is_file() else None
"""
SEGMENT = """
    segment = shared_memory.SharedMemory(f"{FOLDER.name}_{i}", True, len(DATA))  # made
    segment.buf[:] = DATA
"""
MEMFD = """
    file = os.memfd_create("batch")  # made
    os.ftruncate(file, len(DATA))
"""
MAPPED = f"""{MEMFD}
    libc.mmap.restype = ctypes.c_void_p
    address = libc.mmap(None, len(DATA), 3, mmap.MAP_SHARED, file, 0)
    os.close(file)
    ctypes.memset(address, 1, len(DATA))
"""
COPY = "subprocess.run(['cp', FOLDER / 'source', path])  # made"
SHELL = "os.chdir(FOLDER); os.system(f'printf %{len(DATA)}s > part; exec mv part file-{i}')  # made"

# The leak, what mends it, its target, and some words of its advice.
FAULTS = {
    "file": ("path.write_bytes(DATA)  # made", "path.unlink()", "{}/file-*", "Delete the ones"),
    "renamed": (
        "(FOLDER / 'part').write_bytes(DATA)  # made\nos.replace(FOLDER / 'part', path)",
        "os.replace(path, FOLDER / 'latest')",
        "{}/file-*",
        "Delete the ones",
    ),
    "renamed folder": (
        """
        (FOLDER / "part").mkdir()
        (FOLDER / "part/data").write_bytes(DATA)  # made
        os.rename(FOLDER / "part", path)
        """,
        "(path / 'data').unlink()",
        "{}/file-*",
        "Delete the ones",
    ),
    "linked": (
        """
        with tempfile.NamedTemporaryFile(dir=FOLDER) as file:  # made
            file.write(DATA)
            os.link(file.name, path)
        """,
        "path.unlink()",
        "{}/file-*",
        "Delete the ones",
    ),
    "appended": ("LOG.write(DATA)", "LOG.truncate(0)", "{}/log", "rotate"),
    "reopened": (
        "with open(FOLDER / 'source', 'ab') as file: file.write(DATA)  # made",
        "(FOLDER / 'source').write_bytes(DATA)",
        "{}/source",
        "rotate",
    ),
    "segment": (f"{SEGMENT}    segment.close()", "segment.unlink()", "{}_*", "unlink()"),
    "segment kept open": (
        f"{SEGMENT}    KEPT.append(segment)",
        "KEPT.pop().unlink()",
        "{}_*",
        "file descriptors and memory mappings leak too",
    ),
    "memfd": (
        f"{MEMFD}    os.write(file, DATA)",
        "os.close(file)",
        "/memfd:batch (deleted)",
        "Close",
    ),
    "mapped memfd": (
        MAPPED,
        "libc.munmap(ctypes.c_void_p(address), len(DATA))",
        "/memfd:batch (deleted)",
        "unmap",
    ),
    "deleted file": (
        """
        file = open(path, "wb", buffering=0)  # made
        file.write(DATA); path.unlink(); KEPT.append(file)
        """,
        "KEPT.pop().close()",
        "{}/file-* (deleted)",
        "kept by",
    ),
    "child": (COPY, "subprocess.run(['rm', path])", "{}/file-*", "Delete the ones"),
    "shell": (SHELL, "path.unlink()", "{}/file-*", "Delete the ones"),
}


@pytest.fixture
def folder():
    made = Path(tempfile.mkdtemp(prefix="leakhunt-test-", dir="/dev/shm"))
    (made / "source").write_bytes(bytes(SIZE))
    yield made
    shutil.rmtree(made)
    for segment in made.parent.glob(f"{made.name}_*"):
        segment.unlink(missing_ok=True)


@pytest.fixture
def source(folder):
    def source(*bodies, folder=folder, pause=0.002):
        body = "\n".join(textwrap.indent(textwrap.dedent(each), "    ") for each in bodies)
        return SCENARIO.format(folder=str(folder), size=SIZE, body=body, pause=pause)

    return source


def shm_of(run):
    return [each for each in (*run.findings, *run.undecided) if each.kind == "shm"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_leak_is_one_finding(name, soak_outcome, source, folder):
    fault, _, target, advice = FAULTS[name]
    (leak,) = soak_outcome(source(fault), iterations=300).result.runs[0].findings
    assert (leak.kind, leak.targets) == ("shm", [target.format(folder)])
    assert leak.per_iteration == pytest.approx(SIZE, rel=0.05)
    is_opened_once = name == "appended"
    assert leak.place.source.endswith("# opened" if is_opened_once else "# made")
    assert (leak.stage == "step") != is_opened_once
    assert advice in leak.advice


@pytest.mark.parametrize("name", FAULTS)
def test_its_twin_is_clean(name, soak_outcome, source):
    run = soak_outcome(source(*FAULTS[name][:2]), iterations=300).result.runs[0]
    assert (run.status, run.findings, shm_of(run)) == ("completed", [], [])


@pytest.mark.parametrize(
    "body",
    [
        "(FOLDER / f'file-{i % 20}').write_bytes(DATA)",
        "path.write_bytes(DATA); (FOLDER / f'file-{i - 20}').unlink(missing_ok=True)",
        "with open(path, 'wb') as file: file.truncate(1 << 30)",
    ],
    ids=["ring", "queue", "sparse"],
)
def test_files_that_take_no_more_memory_are_clean(body, soak, source):
    assert soak(source(body), iterations=600).verdict in ("clean", "bounded")


def test_files_on_a_disk_are_not_counted(soak_outcome, source):
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as disk:
        outcome = soak_outcome(source("path.write_bytes(DATA)", folder=disk), iterations=300)
    assert not exact_total(outcome.run.recordings[0].history, "shm").any()


def test_another_programs_files_are_not_counted_even_if_they_are_read(soak_outcome, source, folder):
    script = f"i=0; while echo > {folder}/other-$i; do i=$((i+1)); sleep 0.02; done"
    body = "for each in sorted(FOLDER.glob('other-*'))[-3:]: open(each, 'r+b').close()"
    with subprocess.Popen(["sh", "-c", script]) as other:
        try:
            outcome = soak_outcome(source(body), iterations=300)
        finally:
            other.kill()
    assert len(list(folder.glob("other-*"))) > 10
    assert not exact_total(outcome.run.recordings[0].history, "shm").any()


@pytest.mark.parametrize("is_removed", [False, True])
def test_system_v_segments(is_removed, soak, source, folder):
    body = f"""
        segment = libc.shmget(0, 2 * len(DATA), 0o600)  # made
        with open({str(folder / "ids")!r}, "a") as ids: print(segment, file=ids)
        address = ctypes.c_void_p(libc.shmat(segment, None, 0))
        ctypes.memset(address, 1, len(DATA))
        libc.shmdt(address)
        if {is_removed}: libc.shmctl(segment, 0, None)
    """
    try:
        run = soak(source(body), iterations=300)
    finally:
        flags = [f"-m{each}" for each in (folder / "ids").read_text().split()]
        subprocess.run(["ipcrm", *flags], capture_output=True, check=False)
    assert [(each.targets, round(each.per_iteration / SIZE, 1)) for each in run.findings] == (
        [] if is_removed else [(["System V segments"], 1.0)]
    )


def test_a_mapping_that_leaks_apart_is_a_finding_of_its_own(soak, source):
    body = """
        path.write_bytes(DATA)
        with open(FOLDER / "source", "rb") as file: libc.mmap(None, 4096, 1, 1, file.fileno(), 0)
    """
    assert {each.kind for each in soak(source(body), iterations=300).findings} == {"shm", "mmap"}


@pytest.mark.parametrize("is_ring", [False, True])
def test_very_many_files_are_thinned(is_ring, soak_outcome, source):
    body = f"""
        for n in range(100 * i, 100 * i + 100):
            with open(f"{{FOLDER}}/file-{{n % {10_000 if is_ring else 10**9}}}", "wb") as file:
                file.write(b"x")
    """
    outcome = soak_outcome(source(body, pause=0), iterations=600)
    recording, run = outcome.run.recordings[0], outcome.result.runs[0]
    files = exact_total(recording.history, "shm")[-1] / (4 * KIB)
    assert files == pytest.approx(10_000 if is_ring else 60_000, rel=0.1)
    assert sum(len(it.survivors.weight) for it in recording.sites if it.kind == "shm") < 12_000
    assert not recording.samples_dropped
    assert [each.kind for each in shm_of(run)] == ["shm"] * (not is_ring)


@pytest.mark.parametrize("fault", ["path.write_bytes(DATA)  # made", COPY], ids=["own", "child's"])
@pytest.mark.parametrize("is_mended", [False, long_case(True)])
def test_a_command_that_cleans_up_only_as_it_ends(fault, is_mended, run_json, source, tmp_path):
    loop = "for i in range(300):\n    libc.leakhunt_mark(None); step(None, i)\nteardown(None)\n"
    (tmp_path / "app.py").write_text(source(fault, "path.unlink()" * is_mended, pause=0.01) + loop)
    _, result = run_json("--", sys.executable, "app.py")
    leaks = [each for run in result["runs"] for each in run["findings"]]
    assert [(each["kind"], each["place"]["source"]) for each in leaks] == (
        [] if is_mended else [("shm", fault)]
    )


def test_a_pause_is_left_out_and_the_count_goes_on_after_it(source, tmp_path):
    script = """
step(None, 0); libc.leakhunt_checkpoint(1)
step(None, 1); step(None, 2); libc.leakhunt_resume()
step(None, 3); libc.leakhunt_checkpoint(1)
teardown(None)
"""
    (tmp_path / "app.py").write_text(source("path.write_bytes(DATA)") + script)
    with run_probed([sys.executable, tmp_path / "app.py"]) as (_, root):
        last = root.journal.history.checkpoints[-1]
        assert last["totals"][SHM_CLASS].item() == (2, 2 * SIZE)


def test_it_reaches_the_gate_the_exports_and_the_page(
    cli, source, write_scenario, tmp_path, open_page
):
    scenario = write_scenario(source("path.write_bytes(DATA)"))
    result = leakhunt.gate(scenario, iterations=300, max_leak="32KiB", out=tmp_path / "run")
    assert result.exit_status == 1
    assert leakhunt.gate(result.folder, max_leak="128KiB")
    assert "of shared memory" in result.runs[0].summary
    stored = json.loads(cli("report", result.folder, "--format", "json").stdout)
    assert stored["runs"][0]["seconds_to_limit"] > 0

    timeline = cli("report", result.folder, "--format", "csv", "--timeline").stdout
    assert int(list(csv.DictReader(io.StringIO(timeline)))[-1]["shm_memory"]) == 300 * SIZE
    assert '"shm","bytes"' in cli("report", result.folder, "--format", "csv").stdout
    page = open_page((result.folder / "report.html").read_text())
    assert "Shared memory" in page.inner_text("#shm-memory-chart")
    assert "shared memory" in page.inner_text("#kind")


def test_a_budget_of_bytes_does_not_excuse_its_descriptors(source, write_scenario, tmp_path):
    scenario = write_scenario(source(FAULTS["memfd"][0]))
    result = leakhunt.gate(scenario, iterations=300, max_leak="128KiB", out=tmp_path / "run")
    assert [each.kind for each in result.findings] == ["shm"]
    assert {each.name: each.outcome for each in result.checks} == {"leak": "passed", "fd": "failed"}


def test_a_secret_in_a_path_is_not_stored(cli, source, write_scenario, tmp_path):
    secret = "hunter2-Zq81-xK47p"
    body = "(FOLDER / f\"file-{os.environ['API_TOKEN']}{i}\").write_bytes(DATA)"
    arguments = "--iterations", 300, "--json", "--out", "out"
    done = cli("soak", write_scenario(source(body)), *arguments, API_TOKEN=secret)
    assert json.loads(done.stdout)["runs"][0]["findings"][0]["kind"] == "shm"
    assert "hunter2" not in done.stdout
    assert "hunter2" not in repr(load_run(tmp_path / "out"))
