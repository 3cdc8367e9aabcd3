"""GPU memory, through the real nvidia-ml-py and a stand-in for the driver."""

import csv
import io
import json
import subprocess
import sys
import textwrap

import psutil
import pytest
from long_cases import long_case
from mishaps import has_ended, wait_until
from stand_in_gpu import LOAD_CUDA, install_driver

from leakhunt._internal.model.units import MIB

LEAKY = f"""
    {LOAD_CUDA}
    KEPT = []

    def setup():
        cuda.hold(1, 100)

    def step(state, i):
        KEPT.append(bytes(300))
        cuda.hold(0, 500 + 2 * i)
        cuda.await_survey()
"""
STEADY = f"""
    {LOAD_CUDA}

    def setup():
        cuda.hold(0, 500)
        cuda.hold(1, 100)
        for _ in range({{surveys}}):
            cuda.await_survey()

    def step(state, i):
        pass
"""
SERVER = f"""
    import os, time
    {LOAD_CUDA}

    for mebibytes in (300, 400):
        if not os.fork():
            cuda.hold(0, mebibytes)
            time.sleep(1)
            for _ in range(20):
                cuda.await_survey()
            os._exit(0)
    os.wait(), os.wait()
"""


def gpu_check(done):
    (check,) = (each for each in json.loads(done.stdout)["gate"]["checks"] if each["name"] == "gpu")
    return check


@pytest.fixture
def gate_steady(cli, write_scenario):
    def gate(driver, surveys=3):
        scenario = write_scenario(STEADY.format(surveys=surveys))
        options = ("--iterations", 200, "--max-gpu", "1GiB", "--out", "run", "--json")
        return cli("gate", scenario, *options, **driver)

    return gate


def test_a_leak_is_found_gated_and_drawn(cli, write_scenario, tmp_path, open_page):
    scenario = write_scenario(LEAKY)
    options = ("--iterations", 80, "--max-leak", "1KiB", "--max-gpu", "1GiB", "--out", "run")
    done = cli("gate", scenario, *options, **install_driver(tmp_path))
    assert done.returncode == 1, done.stderr
    assert "of device memory an iteration on the GPU" in done.stdout

    result = json.loads((tmp_path / "run/result.json").read_text())
    (run,) = result["runs"]
    leak, host_leak = run["findings"]
    assert (leak["kind"], leak["stack"], host_leak["kind"]) == ("gpu", [], "python")
    assert leak["per_iteration"] == pytest.approx(2 * MIB, rel=0.1)
    assert leak["interval"][0] <= leak["per_iteration"] <= leak["interval"][1]
    assert "no stack" in leak["advice"]
    assert "scenario.py:9 grows in step" in leak["advice"]
    # Both devices count, and each once, though the process is in two lists of each.
    assert 740 * MIB < run["gpu"]["peak"] <= 758 * MIB
    assert run["gpu"]["devices"] in (
        ["GPU 0 (Stand-in A)", "GPU 1 (Stand-in B)"],
        ["GPU 1 (Stand-in B)", "GPU 0 (Stand-in A)"],
    )
    outcomes = {check["name"]: check["outcome"] for check in result["gate"]["checks"]}
    assert outcomes == {"leak": "failed", "gpu": "passed"}

    assert gpu_check(cli("gate", "run", "--max-gpu", "700MiB", "--json"))["outcome"] == "failed"
    assert cli("gate", "run", "--max-leak", "3MiB").returncode == 0
    assert cli("gate", "run", "--baseline", "run").returncode == 0

    table = cli("report", "run", "--format", "csv", "--timeline").stdout
    last = list(csv.DictReader(io.StringIO(table)))[-1]
    assert (int(last["gpu_memory"]), last["gpu_utilisation"]) == (run["gpu"]["memory"], "0.6")

    page = open_page((tmp_path / "run/report.html").read_text())
    assert f"{run['gpu']['memory'] // MIB} MiB" in page.inner_text("#gpu-memory-chart")
    assert "60%" in page.inner_text("#gpu-utilisation-chart")
    assert "MiB" in page.inner_text(".evidence .level")


def test_mig_instances_are_read_in_place_of_their_parent(gate_steady, tmp_path):
    done = gate_steady(install_driver(tmp_path, "mig"))
    (run,) = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["verdict"]) == (0, "clean")
    assert (run["gpu"]["peak"], run["gpu"]["utilisation"]) == (600 * MIB, None)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("no-value", "does not say how much"),
        ("host-pids", "--pid=host"),
        long_case("old", "too old"),
        long_case("mig-refused", "Insufficient Permissions"),
        ("lost", "GPU is lost"),
        long_case("not-loaded", "Driver Not Loaded"),
        ("no-library", "libnvidia-ml.so.1 is missing"),
        ("no-binding", "`gpu` extra"),
    ],
)
def test_what_the_driver_does_not_say_is_unknown(gate_steady, tmp_path, fault, reason):
    driver = install_driver(tmp_path, fault)
    if fault == "no-library":  # an empty file also hides the real one, where there is one
        (tmp_path / "driver/libnvidia-ml.so.1").write_bytes(b"")
    if fault == "no-binding":
        (tmp_path / "pynvml.py").write_text("raise ImportError")
    is_asked = fault not in ("not-loaded", "no-library", "no-binding")
    done = gate_steady(driver, surveys=3 * is_asked)
    (run,) = json.loads(done.stdout)["runs"]
    assert (done.returncode, gpu_check(done)["outcome"]) == (4, "inconclusive")
    assert (run["gpu"]["memory"], run["gpu"]["peak"]) == (None, None)
    assert reason in gpu_check(done)["message"]


def processes_with(driver):
    """Return the live processes that were started with this stand-in."""
    table = driver["STAND_IN_GPU_TABLE"]
    return [
        each
        for each in psutil.process_iter(["environ"])
        if table in (each.info["environ"] or {}).values() and not has_ended(each)
    ]


@pytest.mark.parametrize(
    ("fault", "surveys"),
    [long_case("hang-load", 0), ("hang-init", 0), ("hang-query", 6), ("crash", 6)],
)
def test_a_driver_that_stops_answering_passes_no_budget(gate_steady, tmp_path, fault, surveys):
    """With six surveys, the first five are good, and the soak is over before the last is late."""
    driver = install_driver(tmp_path, fault)
    done = gate_steady(driver, surveys)
    (run,) = json.loads(done.stdout)["runs"]
    assert (done.returncode, run["status"]) == (4, "completed")
    assert gpu_check(done)["outcome"] == "inconclusive"
    assert "GPU memory was not measured" in run["gpu"]["unknown"]
    wait_until(lambda: not processes_with(driver))


def test_a_driver_that_hangs_at_its_shutdown_holds_nothing_up(gate_steady, tmp_path):
    driver = install_driver(tmp_path, "hang-shutdown")
    done = gate_steady(driver)
    assert (done.returncode, gpu_check(done)["measured"]) == (0, 600 * MIB)
    wait_until(lambda: not processes_with(driver))


def test_doctor_and_attach_never_load_the_driver(cli, tmp_path):
    driver = install_driver(tmp_path, "hang-load")
    assert cli("doctor", **driver).returncode == 0
    with subprocess.Popen(["sleep", "60"]) as watched:
        done = cli("attach", watched.pid, "--duration", "1s", **driver)
        watched.kill()
    assert done.returncode == 0, done.stderr


def test_a_soak_that_uses_no_gpu_never_loads_the_binding(cli, write_scenario, tmp_path):
    (tmp_path / "pynvml.py").write_text("raise SystemExit('it was imported')")
    scenario = write_scenario("def step(state, i):\n    pass")
    options = ("--duration", "0.5s", "--max-gpu", "1GiB", "--json")
    done = cli("gate", scenario, *options, **install_driver(tmp_path))
    assert json.loads(done.stdout)["runs"][0]["gpu"] is None
    assert done.returncode == 4
    assert "fall back to the CPU" in gpu_check(done)["message"]


def test_a_commands_processes_share_the_budget(cli, tmp_path):
    (tmp_path / "server.py").write_text(textwrap.dedent(SERVER))
    options = ("--max-gpu", "500MiB", "--duration", "60s", "--json")
    done = cli("gate", *options, "--", sys.executable, "server.py", **install_driver(tmp_path))
    result = json.loads(done.stdout)
    assert result["commands"][0]["peak_gpu"] == gpu_check(done)["measured"] == 700 * MIB
    assert done.returncode == 1
    master, *workers = result["runs"]
    assert master["gpu"] is None  # it loaded the driver, and made no context
    assert {run["gpu"]["peak"] for run in workers} <= {300 * MIB, 400 * MIB}
    assert workers
