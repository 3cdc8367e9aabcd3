"""`leakhunt soak` and `report`, as a user runs them, with workloads that end well and badly."""

import json
import os
import pty
import subprocess
import sys

import pytest
from long_cases import long_case

LEAKY = """
    def step(state, i):
        faults.allocate(64, 0)
        {}
    """


def test_the_last_screen_has_the_whole_answer(cli, write_scenario):
    done = cli(
        "soak", write_scenario(LEAKY.format("")), "--iterations", 2000, "--memory-limit", "2GiB"
    )
    assert done.returncode == 0
    lines = done.stdout.splitlines()
    assert len(lines) <= 24
    assert "LEAK" in lines[0]
    for words in ("B an iteration", "2 GiB would be reached", "step", "Next", "p99", "report.html"):
        assert words in done.stdout
    assert done.stdout.index("faults.allocate(64, 0)") < done.stdout.index("libfaults.so")


def test_json_keeps_the_contract_and_the_folder_says_the_same_later(cli, write_scenario, tmp_path):
    scenario = write_scenario(LEAKY.format("print('chatter')"))
    allocators = ("--allocator", "glibc", "--allocator", "jemalloc")
    done = cli("soak", scenario, *allocators, "--iterations", "2k", "--out", "run", "--json")
    result = json.loads(done.stdout)
    assert (result["format"], result["verdict"]) == (1, "leak")
    assert [run["allocator"] for run in result["runs"]] == ["system", "jemalloc"]
    assert len({run["pid"] for run in result["runs"]}) == 2
    for run in result["runs"]:
        assert (run["status"], run["iterations"], run["verdict"]) == ("completed", 2000, "leak")
        assert run["peak_rss"] > 5e6
        (finding,) = run["findings"]
        assert finding["interval"][0] <= finding["per_iteration"] <= finding["interval"][1]
        assert finding["per_hour"] > finding["per_iteration"]
        outermost = {"function": "step", "file": str(scenario), "line": 3, "library": None}
        assert outermost.items() <= finding["stack"][0].items()
    scenario.unlink()
    (tmp_path / "run").rename(tmp_path / "moved")
    assert (tmp_path / "moved/result.json").read_text() == done.stdout
    assert cli("report", "moved", "--format", "json").stdout == done.stdout
    assert "faults.allocate(64, 0)" in cli("report", "moved").stdout


def test_a_terminal_gets_live_progress(write_scenario, tmp_path):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "leakhunt", "soak", write_scenario(LEAKY.format(""))]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [*command, "--duration", "1s"],
        stdout=subprocess.DEVNULL,
        stderr=writer,
        cwd=tmp_path,
        env=environment,
    ):
        os.close(writer)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - how a terminal says EOF
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    for words in (b"iterations", b"left", b"RSS", b"native heap", b"Python heap"):
        assert words in shown


@pytest.mark.parametrize(
    ("step", "reason", "least_seconds"),
    [
        ("faults.allocate(9, 0)", "it stopped early, since nothing points to the leaked memory", 8),
        long_case(
            "KEPT.append(bytes(99))",
            "it stopped when two checks in a row found the same growth",
            11,
        ),
    ],
    ids=["lost", "held"],
)
def test_with_no_length_it_stops_by_itself_and_says_why(soak, step, reason, least_seconds):
    source = f"import time\nKEPT = []\ndef step(state, i):\n    {step}; time.sleep(1e-3)"
    run = soak(source, iterations=None)
    assert (run.verdict, run.stop_reason) == ("leak", reason)
    assert run.seconds >= least_seconds


def test_a_fast_leak_is_settled_before_it_reaches_the_limit(soak):
    source = "import time\ndef step(state, i):\n    faults.allocate(200_000, 0); time.sleep(1e-3)"
    run = soak(source, iterations=None, memory_limit_bytes=800 << 20)
    assert run.verdict == "leak"
    assert run.peak_rss < 700 << 20


def test_an_ascii_locale_still_gets_its_result(cli, write_scenario):
    arguments = ("soak", write_scenario(LEAKY.format("")), "--iterations", 500)
    done = cli(*arguments, PYTHONIOENCODING="ascii")
    assert (done.returncode, "LEAK" in done.stdout) == (0, True)


@pytest.mark.parametrize("threads", [1, 3])
def test_async_stages_get_each_iteration_once(soak, tmp_path, threads):
    run = soak(
        f"""
        import asyncio
        async def setup():
            return bytearray(3000)
        async def preprocess(seen, i):
            await asyncio.sleep(0)
            return i
        def infer(seen, i):
            seen[i] += 1
        async def postprocess(seen, _):
            await asyncio.sleep(0)
            faults.allocate(64, 0)
        async def teardown(seen):
            open({str(tmp_path / "seen")!r}, "wb").write(seen)
        """,
        iterations=3000,
        threads=threads,
    )
    assert [(each.stage, each.place.line) for each in run.findings] == [("postprocess", 12)]
    assert (tmp_path / "seen").read_bytes() == b"\1" * 3000


def test_a_module_with_a_helper_beside_it(cli, write_scenario, tmp_path):
    (tmp_path / "my app").mkdir()
    write_scenario(LEAKY.format(""), "my app/helper.py")
    (tmp_path / "my app/main.py").write_text("from helper import step")
    (tmp_path / "service").symlink_to("my app")
    for scenario in ("my app/main.py", "service.helper"):
        result = json.loads(cli("soak", scenario, "--iterations", 500, "--json").stdout)
        assert result["runs"][0]["findings"][0]["place"]["file"].endswith("helper.py")


def test_an_exception_shows_the_traceback_and_keeps_what_was_measured(
    cli, write_scenario, tmp_path
):
    scenario = write_scenario(LEAKY.format("1 / (i - 1500)"))
    done = cli("soak", scenario, "--iterations", 5000, "--out", "run")
    assert done.returncode == 3
    for words in ("ZeroDivisionError", "iteration 1,500", "1 / (i - 1500)", "LEAK"):
        assert words in done.stdout
    assert "agent" not in done.stdout
    (run,) = json.loads((tmp_path / "run/result.json").read_text())["runs"]
    assert (run["status"], run["verdict"], run["failure"]["iteration"]) == ("failed", "leak", 1500)


def test_a_failing_import_points_to_another_interpreter(cli, write_scenario):
    done = cli("soak", write_scenario("import absent_package"))
    assert done.returncode == 3
    assert "absent_package" in done.stdout
    assert "--python" in done.stdout


def test_a_brief_peak_in_setup_is_reported_with_its_line(soak, allocator):
    run = soak(
        """
        def setup():
            block = b"x" * 700_000_000
            del block
        def step(state, i): pass
        """,
        iterations=200,
        allocator=allocator,
    )
    assert (run.peak.stage, run.peak.iteration) == ("setup", None)
    assert run.peak_rss == run.peak.rss == pytest.approx(715e6, rel=0.03)
    assert (run.peak.holders[0].place.line, round(run.peak.holders[0].amount / 1e8)) == (3, 7)


def test_a_peak_of_small_objects_in_the_loop_has_its_iteration(soak):
    source = "def step(state, i):\n    i == 777 and len([bytes(100) for _ in range(1_000_000)])"
    peak = soak(source, iterations=1000).peak
    assert (peak.stage, peak.iteration, peak.holders[0].place.line) == ("step", 777, 3)
    assert peak.holders[0].amount == pytest.approx(141e6, rel=0.25)


def test_secrets_stay_out_of_the_folder_and_every_report(cli, write_scenario, tmp_path):
    scenario = write_scenario(
        """
        import os
        def step(state, i):
            print(os.environ["HUB_TOKEN"], os.environ["DATABASE"], os.environ["PLAIN"])
            assert i < 100, os.environ["HUB_TOKEN"] + os.environ["PLAIN"]
        """
    )
    settings = ("--env", "PLAIN=secret-given", "--env", "OMP_NUM_THREADS=1")
    inherited = {"HUB_TOKEN": "secret-inherited", "DATABASE": "db://me:secret-in-url@host"}
    done = cli("soak", scenario, *settings, "--out", "run", **inherited)
    stored = "".join(path.read_text() for path in tmp_path.glob("run/**/*.*"))
    assert "[redacted]" in done.stdout
    assert "OMP_NUM_THREADS=1" in stored
    for secret in ("secret-given", "secret-inherited", "secret-in-url"):
        assert secret not in stored + done.stdout + done.stderr


def test_memray_opens_the_capture_and_shows_the_leak(cli, write_scenario, tmp_path):
    done = cli(
        "soak", write_scenario(LEAKY.format("")), "--iterations", 2000, "--memray", "--out", "run"
    )
    assert done.returncode == 0
    reporter = [
        sys.executable,
        "-m",
        "memray",
        "flamegraph",
        "--leaks",
        "run/memray.bin",
        "-o",
        "m.html",
    ]
    subprocess.run(reporter, cwd=tmp_path, check=True, capture_output=True)
    assert "faults.allocate(64, 0)" in (tmp_path / "m.html").read_text()
