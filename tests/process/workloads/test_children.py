"""A scenario's children are measured, judged by its iterations, and held to its budgets."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from long_cases import long_case

from leakhunt._internal.session import registry
from leakhunt._internal.store.folder import load_run
from leakhunt._internal.workflows.outcome import open_run

POOL = """
import functools, multiprocessing, time

KEPT = []

@functools.lru_cache(maxsize=8)
def table(number):
    return bytearray(50_000)

def work(i):
    table(i % 8)
    {leak}
    time.sleep(0.001)

def setup():
    return multiprocessing.get_context({method!r}).Pool({workers}, maxtasksperchild={tasks})

def step(pool, i):
    pool.map(work, [i] * {workers}, chunksize=1)

def teardown(pool):
    pool.terminate()
"""
LEAK_LINE = 12


def pool(leak="pass", method="fork", workers=1, tasks=None):
    return POOL.format(leak=leak, method=method, workers=workers, tasks=tasks)


def verdicts(outcome):
    return [(run.mode, run.verdict) for run in outcome.result.runs]


@pytest.mark.parametrize("method", ["fork", "spawn", long_case("forkserver")])
def test_a_workers_leak_has_its_line_its_holder_and_the_scenarios_rate(soak_outcome, method):
    outcome = soak_outcome(pool("KEPT.append(bytearray(10_000))", method), iterations=2500)
    own, *children = outcome.result.runs
    assert (own.mode, own.verdict, own.iterations) == ("scenario", "clean", 2500)
    (worker,) = [each for each in children if each.verdict != "clean"]
    (leak,) = worker.findings
    assert (worker.mode, leak.counted_by, leak.place.line) == ("child", "scenario", LEAK_LINE)
    assert leak.per_iteration == pytest.approx(10_070, rel=0.05)
    assert "scenario.KEPT" in leak.holder[0]


def test_a_childs_small_objects_are_traced_to_their_true_line(soak_outcome):
    outcome = soak_outcome(pool("KEPT.append({'number': i})"), iterations=2500)
    own, worker = outcome.result.runs
    assert (own.iterations, worker.findings[0].place.line) == (2500, LEAK_LINE)


def test_a_program_of_its_own_is_measured_too(soak_outcome, tmp_path):
    (tmp_path / "echo.c").write_text(
        "#include <stdlib.h>\n#include <unistd.h>\nint main(void) { char byte;\n"
        "while (read(0, &byte, 1) > 0) { byte = *(char *)calloc(1, 3000); usleep(500);\n"
        "if (write(1, &byte, 1) < 0) return 1; } }\n"
    )
    subprocess.run(["cc", "-g", "echo.c", "-o", "echo"], cwd=tmp_path, check=True)
    outcome = soak_outcome(
        f"""
        from subprocess import PIPE, Popen
        def setup():
            return Popen([{str(tmp_path / "echo")!r}], stdin=PIPE, stdout=PIPE, bufsize=0)
        def step(echo, i):
            echo.stdin.write(b"x")
            echo.stdout.read(1)
        """,
        iterations=3000,
    )
    (leak,) = outcome.result.runs[1].findings
    assert (leak.kind, leak.place.line, leak.retention) == ("native", 4, "lost")
    assert leak.per_iteration == pytest.approx(3000, rel=0.05)


@pytest.mark.parametrize("tasks", [None, 5, 300])
def test_sound_workers_raise_no_alarm_however_often_they_are_recycled(soak_outcome, tasks):
    outcome = soak_outcome(pool(workers=2, tasks=tasks), iterations=300 if tasks == 5 else 2500)
    assert outcome.result.verdict in ("clean", "bounded"), verdicts(outcome)


def test_recycled_workers_are_stored_one_by_one_and_judged_together(soak_outcome):
    outcome = soak_outcome(pool("KEPT.append(bytearray(10_000))", tasks=600), iterations=3100)
    stored = [each for each in load_run(outcome.folder).recordings if each.has_ended]
    assert [each.workers for each in stored if each.role == "member"] == [1] * 5
    (together,) = [each for each in open_run(outcome.folder).result.runs if each.findings]
    assert together.workers > 2
    assert together.findings[0].per_iteration == pytest.approx(10_070, rel=0.1)


@pytest.mark.parametrize("environment", [None, {}])
def test_brief_helpers_raise_no_alarm(soak_outcome, environment):
    outcome = soak_outcome(
        f"""
        import subprocess
        def step(state, i):
            if i % 10 == 0:
                subprocess.run(["/bin/sleep", "0.15"], env={environment}, check=True)
        """,
        iterations=200,
    )
    assert verdicts(outcome) == [("scenario", "clean")]


def test_a_lasting_child_that_cannot_be_measured_makes_it_inconclusive(soak_outcome):
    outcome = soak_outcome(
        """
        import subprocess, time
        def setup():
            return subprocess.Popen(["/bin/sleep", "100"], env={})
        def step(state, i):
            time.sleep(0.001)
        """,
        iterations=1500,
    )
    assert verdicts(outcome) == [("scenario", "clean"), ("child", "inconclusive")]
    assert "LD_PRELOAD" in outcome.result.runs[1].advice


def test_a_daemon_stays_only_if_it_leaves_both_the_session_and_the_environment(soak, tmp_path):
    soak(
        f"""
        import subprocess
        def step(state, i): ...
        def teardown(state):
            ways = [({{}}, True), (None, True), ({{}}, False)]
            pids = [subprocess.Popen(["/bin/sleep", "30"], env=env, start_new_session=is_apart).pid
                    for env, is_apart in ways]
            open({str(tmp_path / "pids")!r}, "w").write(repr(pids))
        """,
        iterations=100,
    )
    pids = json.loads((tmp_path / "pids").read_text())
    alive = [each for each in pids if Path(f"/proc/{each}/exe").exists()]
    for pid in alive:
        os.kill(pid, signal.SIGKILL)
    assert alive == pids[:1]


def test_what_a_child_does_in_setup_is_not_judged(soak_outcome):
    outcome = soak_outcome(
        """
        import subprocess, time
        def setup():
            subprocess.run(["/bin/sleep", "2.5"], env={}, check=True)
        def step(state, i):
            time.sleep(0.001)
        """,
        iterations=500,
    )
    assert verdicts(outcome) == [("scenario", "clean")]


def gate(cli, scenario, *options):
    done = cli("gate", scenario, "--iterations", "1500", "--json", *options)
    failed = [it for it in json.loads(done.stdout)["gate"]["checks"] if it["outcome"] == "failed"]
    return done.returncode, [(each["name"], each["process"]) for each in failed]


@pytest.mark.long
def test_budgets_of_memory_apply_to_the_whole_tree(cli, write_scenario):
    scenario = write_scenario(pool("KEPT.append(b'x' * (10_000 + i % 2))", workers=2))
    assert gate(cli, scenario, "--max-leak", "1MiB", "--max-peak", "40MiB") == (1, [("peak", None)])
    assert gate(cli, scenario, "--max-leak", "16KiB") == (1, [("leak", None)])


@pytest.mark.long
def test_a_baseline_is_held_against_the_whole_trees_leak(soak_outcome, cli):
    def leaking(workers, size):
        source = pool(f"KEPT.append(bytearray({size}))", workers=workers)
        return soak_outcome(source, iterations=1500).folder

    known, same, doubled = leaking(2, 10_000), leaking(1, 20_000), leaking(4, 10_000)
    assert [cli("gate", it, "--baseline", known).returncode for it in (same, doubled)] == [0, 1]


def test_a_worker_that_is_replaced_once_is_still_judged(soak_outcome):
    outcome = soak_outcome(pool("KEPT.append(bytearray(10_000))", tasks=1100), iterations=2000)
    assert verdicts(outcome) == [("scenario", "clean"), ("child", "leak"), ("child", "leak")]


@pytest.mark.parametrize(("size", "is_leak"), [(100, False), (100_000, True)])
def test_a_recycled_workers_growth_matters_by_what_one_life_gathers(soak_outcome, size, is_leak):
    source = pool(f"KEPT.append(bytearray({size})); time.sleep(0.01)", workers=2, tasks=60)
    verdict = soak_outcome(source, iterations=500).result.verdict
    assert verdict in (["leak"] if is_leak else ["clean", "bounded"])


@pytest.mark.parametrize("seconds", ["60", "0"], ids=["sleeping", "zombies"])
def test_children_that_multiply_are_no_pass(soak_outcome, seconds):
    outcome = soak_outcome(
        f"""
        import os, time
        def step(state, i):
            if i % 10 == 0:
                os.spawnl(os.P_NOWAIT, "/bin/sleep", "sleep", "{seconds}")
            time.sleep(0.025)
        """,
        iterations=200,
    )
    assert outcome.result.runs[0].opinions[0].rule == "more-processes"
    assert ("zombies" in outcome.result.runs[0].summary) == (seconds == "0")


def test_no_more_children_get_tables_than_there_is_memory_for(soak_outcome, monkeypatch):
    monkeypatch.setattr(registry, "common_room_bytes", lambda _: 1 << 20)
    outcome = soak_outcome(
        """
        import subprocess, time
        def setup():
            return [(subprocess.Popen(["sleep", "60"]), time.sleep(1)) for _ in range(2)]
        def step(state, i):
            time.sleep(0.01)
        """,
        iterations=400,
    )
    assert sorted(verdicts(outcome)[1:]) == [("child", "clean"), ("child", "inconclusive")]


def test_a_child_with_little_address_space_runs_as_it_would_alone(soak):
    run = soak(
        """
        import subprocess, sys
        def step(state, i):
            if i == 0:
                script = 'ulimit -v 45000; exec "$0" -S -c "bytearray(15 << 20)"'
                subprocess.run(["sh", "-c", script, sys.executable], check=True)
        """,
        iterations=100,
    )
    assert run.verdict == "clean"


def test_collections_do_not_copy_what_forked_workers_share(soak_outcome):
    outcome = soak_outcome(
        """
        import multiprocessing, time
        def setup():
            shared = [[number] for number in range(1_000_000)]
            return shared, multiprocessing.get_context("fork").Pool(1)
        def step(state, i):
            state[1].apply(time.sleep, [0.002])
        """,
        iterations=700,
    )
    assert outcome.result.commands[0].peak_pss < 1.15 * outcome.result.runs[0].peak_rss


def test_the_memory_limit_stops_a_tree_whose_children_fill_it(soak_outcome):
    source = pool("KEPT.append(b'x' * (100_000 + i % 2))", workers=2)
    outcome = soak_outcome(source, iterations=100_000, memory_limit_bytes=200 << 20)
    own, *workers = outcome.result.runs
    assert (own.status, [each.verdict for each in workers]) == ("over-limit", ["leak", "leak"])
    assert outcome.result.commands[0].peak_pss < 280 << 20
    assert max(each.seconds_to_limit for each in workers) < 0.2


def test_a_tests_children_are_judged(tmp_path):
    source = """
        import concurrent.futures, multiprocessing, pytest
        KEPT = []
        def work():
            KEPT.append(bytearray(10_000))
        @pytest.fixture
        def workers():
            context = multiprocessing.get_context("fork")
            with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
                yield executor
        @pytest.mark.leakhunt(duration="2s")
        def test_work(workers):
            workers.submit(work).result()
    """
    (tmp_path / "test_pool.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (done.returncode, "test_pool.KEPT" in done.stdout) == (1, True), done.stdout
