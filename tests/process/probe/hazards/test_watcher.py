"""Under `run` each process has a thread of ours, which the program must not notice."""

import os
import shutil
import subprocess
import sys
import textwrap

import psutil
import pytest
from get_pythons import VERSIONS, link_for
from long_cases import long_except

from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.workflows.run import run

# It can then change its root, whoever runs the tests.
AS_ROOT = () if os.geteuid() == 0 else ("unshare", "--map-root-user")


@pytest.fixture
def run_python(tmp_path):
    """The result, the exit status and the output."""

    def run_it(source, python=sys.executable, launcher=(), **environment):
        program = tmp_path / "program.py"
        program.write_text("import signal; signal.alarm(60)\n" + textwrap.dedent(source))
        outcome = run(
            RunOptions(
                command=(*launcher, str(python), str(program)),
                environment=environment,
                logs_output=True,
                out=tmp_path / "out",
            )
        )
        output = (outcome.folder / "output-system.log").read_text()
        return outcome.result, outcome.result.commands[0].exit_status, output

    return run_it


@pytest.mark.parametrize("version", VERSIONS[VERSIONS.index("3.12") :])
def test_a_fork_warns_only_of_the_programs_own_threads(run_python, version):
    source = """
        import ctypes, os, warnings
        def count_warnings(in_child=lambda: None):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                child = os.fork()
            if not child:
                in_child()
                os._exit(0)
            os.wait()
            print(len(caught), flush=True)
        count_warnings(in_child=count_warnings)
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.pause, None)
        count_warnings()
    """
    assert run_python(source, link_for(version))[1:] == (0, "0\n0\n1\n")


# With the collector's own turns out of reach, only ours can finalize the cycles.
AWAITS_COLLECTIONS = """
        import gc, sys, threading, time
        gc.set_threshold(10**9)
        finalized_on, most_threads = [], 0
        class Cycle:
            def __del__(self):
                finalized_on.append(threading.get_ident())
        def await_collections(count):
            global most_threads
            for done in range(len(finalized_on), len(finalized_on) + count):
                cycle = Cycle(); cycle.itself = cycle; del cycle
                while len(finalized_on) == done:
                    most_threads = max(most_threads, len(sys._current_exceptions()))
                    [str(n) for n in range(10, 50)]
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_garbage_is_collected_with_no_thread_of_ours_in_the_interpreter(run_python, version):
    """`_current_exceptions` lists the threads that faulthandler does, and never yields the GIL."""
    source = """
        await_collections(2)
        print(most_threads, set(finalized_on) == {threading.get_ident()})
    """
    assert run_python(AWAITS_COLLECTIONS + source, link_for(version))[1:] == (0, "1 True\n")


def test_garbage_is_still_collected_where_the_main_thread_cannot_be_asked(run_python):
    source = """
        await_collections(1)
        threading.Thread(target=await_collections, args=[2]).start()
    """
    assert run_python(AWAITS_COLLECTIONS + source, PYTHONMALLOC="malloc")[1:] == (0, "")


def test_a_finalizer_may_end_the_process_on_our_thread(run_python):
    source = """
        import os
        Cycle.__del__ = lambda _: os._exit(7)
        threading.Thread(target=lambda: (time.sleep(0.05), await_collections(1))).start()
    """
    assert run_python(AWAITS_COLLECTIONS + source)[1:] == (7, "")


def test_a_wait_for_a_core_is_not_the_end_of_the_imports(run_python):
    """Beside its rival, the main thread needs some 300 ms for 30 ms of work."""
    source = """
        import ctypes, os, time
        count_iterations = ctypes.CDLL(None).leakhunt_iterations
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        os.posix_spawnp("timeout", ["timeout", "0.5", "sh", "-c", "while :; do :; done"], {})
        os.nice(10)
        end, cpu_end = time.monotonic() + 0.5, time.thread_time() + 0.03
        while time.monotonic() < end and time.thread_time() < cpu_end:
            assert not count_iterations()
    """
    assert run_python(source)[1:] == (0, "")


def test_start_up_is_not_judged_in_place_of_a_brief_marked_loop(run_python):
    source = """
        import ctypes, time
        mark, model, end = ctypes.PyDLL(None).leakhunt_mark, [], time.monotonic() + 2.5
        while time.monotonic() < end:
            model.append(bytes(500))
            time.sleep(0.001)
        for _ in range(100):
            mark(None)
    """
    (process,) = run_python(source)[0].runs
    assert (process.iterations, process.findings) == (100, [])


def test_after_a_chroot_the_program_goes_on_in_silence_and_is_not_cleared(run_python, tmp_path):
    """The probe then fails to write at each checkpoint, and to find its supervisor's lock."""
    source = f"""
        import ctypes, os, time
        mark = ctypes.PyDLL(None).leakhunt_mark
        def work(iterations):
            for _ in range(iterations):
                mark(None)
                time.sleep(0.005)
        work(100)
        os.chroot({str(tmp_path)!r})
        work(450)
    """
    result, status, output = run_python(source, launcher=AS_ROOT)
    assert (status, output, result.verdict) == (0, "", "inconclusive")
    assert any("without a chroot" in note for note in result.runs[0].notes)


def test_after_a_chroot_a_process_still_ends_if_leakhunt_is_killed(tmp_path):
    """The shell's child is told nothing by the kernel, so it must find that out for itself."""
    source = "import os, time; os.chroot('.'); print(os.getpid(), flush=True); time.sleep(100)"
    command = ["sh", "-c", '"$@"; true', "sh", *AS_ROOT, sys.executable, "-c", source]
    with subprocess.Popen(
        [sys.executable, "-m", "leakhunt", "run", "--", *command],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    ) as supervisor:
        program = psutil.Process(int(supervisor.stdout.readline()))
        (sweeper,) = (
            each
            for each in psutil.Process(supervisor.pid).children()
            if "sweeper.py" in " ".join(each.cmdline())
        )
        spool = sweeper.cmdline()[-2]
        sweeper.kill()
        supervisor.kill()
        supervisor.wait()
        try:
            supervisor.communicate(timeout=60)  # its output ends when it does
        except subprocess.TimeoutExpired:
            program.kill()
            raise
        finally:
            shutil.rmtree(spool)


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_a_program_that_collects_for_itself_is_left_to_it(run_python, version):
    source = """
        import ctypes, gc, time
        mark = ctypes.PyDLL(None).leakhunt_mark
        def collections_of_ours(own):
            before = gc.get_stats()[2]["collections"]
            for _ in range(150):
                own and gc.collect()
                mark(None), [[] for _ in range(100)], time.sleep(0.01)
            return gc.get_stats()[2]["collections"] - before - 150 * own
        print(collections_of_ours(own=True), collections_of_ours(own=False) > 0)
    """
    assert run_python(source, link_for(version))[1:] == (0, "0 True\n")


WITH_SUBINTERPRETERS = """
        import ctypes, os, sys, threading, time
        name = "_interpreters" if sys.version_info >= (3, 13) else "_xxsubinterpreters"
        interpreters = __import__(name)
        def in_a_subinterpreter(source):
            interpreter = interpreters.create()
            assert not interpreters.run_string(interpreter, source)
            interpreters.destroy(interpreter)
        while not ctypes.CDLL(None).leakhunt_iterations():
            time.sleep(0.02)
"""


@pytest.mark.parametrize("version", long_except(VERSIONS, "3.14"))
def test_the_group_can_be_changed_from_any_interpreter_with_or_without_the_gil(run_python, version):
    source = """
        def work_and_change_group():
            in_a_subinterpreter(
                "import posix\\n"
                "[str(n) for n in range(3000)], posix.setgid(posix.getgid())"
            )
            for library in (ctypes.CDLL(None), ctypes.PyDLL(None)):
                assert library.setgid(os.getgid()) == 0
        threads = [threading.Thread(target=work_and_change_group) for _ in range(2)]
        for thread in threads:
            thread.start()
        work_and_change_group()
        for thread in threads:
            thread.join()
        print("finished")
    """
    outcome = run_python(
        WITH_SUBINTERPRETERS + source, link_for(version), _LEAKHUNT_STACK_EVERY="16"
    )
    assert outcome[1:] == (0, "finished\n")


def test_collections_leave_a_subinterpreters_cache_of_methods_sound(run_python):
    source = """
        sys.setswitchinterval(1e-5)
        def make_garbage():
            while True:
                [str(number) for number in range(50)], time.sleep(0.0005)
        def work():
            for _ in range(150):
                in_a_subinterpreter("import json")
            print("finished", flush=True)
            os._exit(0)
        threading.Thread(target=work).start()
        make_garbage()
    """
    assert run_python(WITH_SUBINTERPRETERS + source, link_for("3.10"))[1:] == (0, "finished\n")


@pytest.mark.parametrize("version", [VERSIONS[0], VERSIONS[-1]])
def test_a_subinterpreter_may_end_the_process(run_python, version):
    source = """
        in_a_subinterpreter("import posix; posix._exit(7)")
    """
    assert run_python(WITH_SUBINTERPRETERS + source, link_for(version))[1:] == (7, "")


def test_a_change_of_group_does_not_wait_for_ever_for_our_thread(run_python):
    """A finalizer on our thread waits for a lock, whose holder then needs that thread to stop."""
    source = """
        import os
        lock, is_finalizing = threading.Lock(), threading.Event()
        def finalize(_):
            is_finalizing.set()
            with lock:
                finalized_on.append(threading.get_ident())
        def work():
            with lock:
                cycle = Cycle(); cycle.itself = cycle; del cycle
                is_finalizing.wait()
                os.setgid(os.getgid())
            await_collections(2)
        Cycle.__del__ = finalize
        thread = threading.Thread(target=work)
        thread.start(), thread.join()
    """
    assert run_python(AWAITS_COLLECTIONS + source)[1:] == (0, "")


def test_the_program_always_gets_the_lowest_free_descriptor(run_python):
    """It also closes one twice, as bash does, and so would close any that our thread had open."""
    source = """
        import os, time
        lowest = os.dup(1)
        os.close(lowest)
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            assert os.dup(1) == lowest
            os.close(lowest)
            os.closerange(lowest, lowest + 4)
    """
    result, status, output = run_python(source)
    assert (status, output, result.verdict) == (0, "", "clean")
