"""`--scheduler`, on a real scheduler whose two workers have working directories of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys

import dask
import numpy as np
import onnx
import psutil
import pytest
from dask_cluster import has_ended, running, scheduler, wait_until, worker_command
from distributed import Client, LocalCluster

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.errors import UsageError
from leakhunt._internal.integrations.dask.cluster import connect

# The first soak to find the file that PAUSE names takes it, says who it is, and waits.
PAUSING = """
import os, subprocess, time

def pause():
    try:
        os.rename(os.environ["PAUSE"], os.environ["PAUSE"] + ".taken")
    except (KeyError, FileNotFoundError):
        return
    child = subprocess.Popen(["sleep", "600"])
    with open(os.environ["PAUSE"] + ".taken", "w") as file:
        print(os.getppid(), os.getpid(), child.pid, file=file)
    time.sleep(600)
"""
PLAN = """
allocators = ["system", "jemalloc", "mimalloc", "tcmalloc"]
iterations = 600
env = { MKL_NUM_THREADS = 3 }

[[scenarios]]
scenario = "clean.py"

[[scenarios]]
scenario = "native.py"
param = { size = "data/size.txt" }

[[scenarios]]
scenario = "kept.py"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The first worker has a nanny, which replaces it. The second has none, and many threads."""
    folder = tmp_path_factory.mktemp("cluster")
    with (
        scheduler(folder) as address,
        running(worker_command(address, "--nthreads", "1", "--name", "nursed"), folder / "a"),
        running(worker_command(address, "--nthreads", "4", "--no-nanny"), folder / "b"),
        Client(address, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster.scheduler.address


@pytest.fixture
def project(tmp_path, write_scenario):
    (tmp_path / "project/data").mkdir(parents=True)
    for name, text in {"plan.toml": PLAN, "pausing.py": PAUSING, "data/size.txt": "64"}.items():
        (tmp_path / "project" / name).write_text(text)
    write_scenario(
        """
        import os
        assert not {"MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS"} & os.environ.keys()
        assert os.environ["MKL_NUM_THREADS"] == "3"
        def step(state, i): return bytes(100)
        """,
        "project/clean.py",
    )
    write_scenario(
        """
        import pausing
        PARAMS = {"size": ""}
        def setup(): pausing.pause(); return int(open(PARAMS["size"]).read())
        def step(size, i): faults.allocate(size, 0)
        """,
        "project/native.py",
    )
    write_scenario(
        """
        import pathlib
        SIZE, KEPT = int((pathlib.Path(__file__).parent / "data" / "size.txt").read_text()), []
        def step(state, i): KEPT.append(bytes(SIZE + 600))
        """,
        "project/kept.py",
    )
    (tmp_path / "pause").touch()
    return tmp_path


def _start(folder, *arguments):
    command = [sys.executable, "-m", "leakhunt", *arguments, "--json", "--out", "out"]
    command += ["--env", f"PAUSE={folder / 'pause'}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def _paused_pids(folder):
    taken = folder / "pause.taken"
    return list(map(int, wait_until(lambda: taken.exists() and taken.read_text()).split()))


def _answers(result):
    return [
        (
            run["allocator"],
            run["verdict"],
            [(each["kind"], each["place"]) for each in run["findings"]],
        )
        for run in result["runs"]
    ]


def test_one_scenario_under_several_allocators_is_one_result(address, cli, tmp_path):
    weights = onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 64]) for name in "xy")
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "g", [x], [y], [weights])
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    library = shutil.copy(find_allocator("jemalloc").library, tmp_path / "libmine.so")
    allocators = ("--allocator", "glibc", "--allocator", library)
    options = ("--iterations", "200", "--scheduler", address, "--out", "out", "--json")
    done = cli("soak", "model.onnx", *allocators, *options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [row["allocator"] for row in result["allocators"]["rows"]] == ["system", str(library)]
    assert (result["scenario"], result["cells"]) == ("model.onnx", [])
    assert all(run["contended"] for run in result["runs"])
    assert json.loads(cli("report", "out", "--format", "json").stdout) == result


def test_workers_that_lack_something_are_named_first(cluster, address, cli, project):
    def spoil(version, dask_worker):
        import leakhunt

        if dask_worker.name == "nursed":
            leakhunt.__version__, version = version, leakhunt.__version__
        return version

    (nursed, version), (other, _) = sorted(
        cluster.run(spoil, "0.0.1").items(), key=lambda item: item[1] == "0.0.1"
    )
    try:
        done = cli("gate", "project/plan.toml", "--scheduler", address, "--python", "./nowhere")
    finally:
        cluster.run(spoil, version)
    assert done.returncode == 2
    assert f"{nursed} gets no cells. It has leakhunt 0.0.1" in done.stderr
    assert f"{other} gets no cells that need {project / 'nowhere'}" in done.stderr
    assert "No worker can run clean under system" in done.stderr
    assert not (project / "leakhunt-runs").exists()


def test_ctrl_c_cancels_and_keeps_what_came_back(address, project):
    arguments = ("soak", "project/plan.toml", "--allocator", "system", "--jobs", "1")
    with _start(project, *arguments, "--scheduler", address) as process:
        pids = _paused_pids(project)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 130
    assert [cell["exit_status"] for cell in json.loads(output)["cells"]] == [0, 130, 130]
    wait_until(lambda: all(map(has_ended, pids)))


@pytest.mark.long
def test_a_plan_gives_the_local_verdicts_though_a_worker_is_killed(address, cli, project):
    with _start(project, "gate", "project/plan.toml", "--scheduler", address) as process:
        pids = _paused_pids(project)
        keeper = psutil.Process(pids[0]).parent()
        os.kill(keeper.ppid(), signal.SIGKILL)
        output, remarks = process.communicate()
    assert process.returncode == 1, remarks
    assert "was lost" in remarks
    wait_until(lambda: all(map(has_ended, pids)))
    result = json.loads(output)
    assert [run["verdict"] for run in result["runs"]] == ["clean"] * 4 + ["leak"] * 8
    assert result["runs"][4]["findings"][0]["place"]["file"] == str(project / "project/native.py")
    local = cli("gate", "project/plan.toml", "--jobs", "2", "--json", "--baseline", "out")
    assert local.returncode == 0, local.stdout
    assert _answers(json.loads(local.stdout)) == _answers(result)


def test_no_scheduler_and_no_workers(free_port):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(UsageError, match="Cannot reach a Dask scheduler"),
        connect(f"127.0.0.1:{free_port}", None, print),
    ):
        pass
    with (
        LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **options) as empty,
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        pytest.raises(UsageError, match="had no workers"),
        connect(empty.scheduler_address, None, print),
    ):
        pass
