"""Threads, forks, exceptions and unruly scenarios leave the verdict right. See also hazards/."""

import pytest


def test_cxx_exceptions_and_a_failed_new_leave_tracing_on(soak, allocator):
    run = soak(
        """
        def step(state, i):
            assert faults.throw_and_catch() == 2
            faults.allocate(72, 0)
        """,
        iterations=2000,
        allocator=allocator,
    )
    assert [(each.place.line, round(each.per_iteration / 72, 1)) for each in run.findings] == [
        (4, 1)
    ]


def test_forks_beside_allocating_threads_neither_hang_nor_count(soak, allocator):
    run = soak(
        """
        import os, subprocess, threading
        def spin():
            while True:
                faults.churn(2000, 1)
        def setup():
            threading.Thread(target=spin, daemon=True).start()
        def step(state, i):
            if (child := os.fork()) == 0:
                faults.allocate(100_000, 0)
                faults.map_pages(8192, 0)
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            if i % 20 == 0:
                assert subprocess.check_output("echo $((6 * 7))", shell=True) == b"42\\n"
        """,
        iterations=200,
        allocator=allocator,
    )
    assert run.findings == []


def test_more_threads_than_slots_are_still_counted(soak):
    run = soak(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        def setup():
            everyone = threading.Barrier(301)
            def idle():
                faults.allocate(10, 1)
                everyone.wait()
                threading.Event().wait()
            for _ in range(300):
                threading.Thread(target=idle, daemon=True).start()
            everyone.wait()
            return ThreadPoolExecutor(1)
        def step(pool, i):
            pool.submit(faults.allocate, 40, 0).result()
        """,
        iterations=1500,
    )
    assert run.findings[0].per_iteration == pytest.approx(40, rel=0.1)


def test_a_scenario_may_close_descriptors_change_folder_and_print_without_end(soak_outcome):
    outcome = soak_outcome(
        """
        import os, sys
        def step(state, i):
            os.closerange(3, 200)
            os.chdir("/")
            assert sys.stdin.read() == ""
            print("x" * 2000)
            faults.allocate(64, 0)
        """,
        iterations=3000,
    )
    assert outcome.result.runs[0].findings[0].place.line == 8
    (log,) = outcome.folder.glob("processes/*/output.log")
    assert 2e6 < log.stat().st_size < 2.2e6
