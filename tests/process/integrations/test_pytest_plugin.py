"""Real pytest, on tests that leak and tests that do not."""

import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

IMPORTS = """
import asyncio, logging, os, sys, unittest, warnings
import pytest
soaked = pytest.mark.leakhunt(iterations=600)
"""


@pytest.fixture
def run_pytest(tmp_path, write_scenario):
    """Returns the finished process, and each test's outcome and message."""

    def run(source, *arguments):
        path = write_scenario(source, "test_it.py")
        prologue, _, rest = path.read_text().partition("\n")
        path.write_text(f"{prologue}{IMPORTS}{rest}")
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "--junitxml", "out.xml", *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=400,
            check=False,
        )
        outcomes = {}
        for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase"):
            problem = next((each for each in case if each.get("message")), None)
            if problem is None:
                outcomes[case.get("name")] = "passed"
            else:
                text = f"{problem.tag}: {problem.get('message')}\n{problem.text}"
                outcomes[case.get("name")] = text
        return done, outcomes

    return run


def test_a_leak_fails_with_its_line_and_its_report(run_pytest, tmp_path):
    done, outcomes = run_pytest("""
        @pytest.fixture
        def cache():
            with open("setups", "a") as file:
                file.write("up ")
            yield {}
            with open("setups", "a") as file:
                file.write("down")

        @soaked
        def test_held(cache):
            cache[len(cache)] = bytearray(200)

        @pytest.mark.leakhunt(iterations=600, allocator="jemalloc")
        class TestNative:
            @pytest.mark.parametrize("size", [0, 64])
            def test_lost(self, size):
                size and faults.allocate(size, 0)

            @pytest.mark.leakhunt(max_leak="1KiB")
            def test_allowed(self):
                faults.allocate(64, 0)
    """)
    assert done.returncode == 1
    assert outcomes["test_lost[0]"] == outcomes["test_allowed"] == "passed"
    assert "64 B an iteration at test_it.py:21" in outcomes["test_lost[64]"]
    assert "(jemalloc)" in outcomes["test_lost[64]"]
    assert "fixtures['cache']" in outcomes["test_held"]
    assert "pluggy" not in done.stdout.partition("FAILURES")[2]
    assert (tmp_path / "setups").read_text() == "up down"
    reports = set(re.findall(r"Report: (\S+)", done.stdout))
    assert reports == set(map(str, tmp_path.glob("leakhunt-runs/*/report.html")))
    assert len(reports) == 2
    assert all("test_it.py" in Path(each).read_text() for each in reports)


def test_what_pytest_keeps_is_not_the_tests_leak(run_pytest):
    done, outcomes = run_pytest(
        """
        @soaked
        def test_noisy(record_property, request):
            print("out" * 50)
            print("err" * 50, file=sys.stderr)
            logging.warning("log %s", object())
            warnings.warn(f"unique {os.urandom(8)}")
            record_property("name", 1)
            request.addfinalizer(open(os.devnull).close)

        @pytest.fixture
        def frozen(monkeypatch):
            for name in ("time.monotonic_ns", "json.dumps", "json.loads", "os.rename"):
                monkeypatch.setattr(name, lambda *_, **__: 0)

        @soaked
        def test_recording(frozen, capsys, caplog, recwarn, monkeypatch, mocker, subtests):
            print("out" * 50)
            logging.warning("log")
            warnings.warn("once")
            monkeypatch.delenv("PATH")
            mocker.patch("os.getcwd", autospec=True)()
            with subtests.test("part"):
                assert (len(caplog.records), len(recwarn)) == (1, 1)
        """,
        "--capture=sys",
    )
    assert set(outcomes.values()) == {"passed"}, done.stdout
    assert done.returncode == 0


def test_async_and_unittest_tests_under_xdist(run_pytest):
    done, outcomes = run_pytest(
        """
        pytestmark = soaked

        async def test_without_a_plugin(worker_id):
            assert worker_id.startswith("gw")
            await asyncio.sleep(0)
            faults.allocate(48, 0)

        @pytest.mark.asyncio
        async def test_with_a_plugin():
            await asyncio.sleep(0)

        class TestOld(unittest.TestCase):
            def test_wrong(self):
                self.assertEqual(1, 2)

        class TestIsolated(unittest.IsolatedAsyncioTestCase):
            async def asyncSetUp(self):
                self.queue = asyncio.Queue()
                self.addAsyncCleanup(asyncio.sleep, 0)

            async def test_isolated(self):
                await self.queue.put(bytes(500))

            async def test_isolated_leak(self):
                faults.allocate(96, 0)
        """,
        "-n2",
    )
    assert done.returncode == 1
    assert "48 B an iteration at test_it.py:10" in outcomes["test_without_a_plugin"]
    assert outcomes["test_with_a_plugin"] == "passed"
    assert "1 != 2" in outcomes["test_wrong"]
    assert outcomes["test_isolated"] == "passed"
    assert "96 B an iteration at test_it.py:29" in outcomes["test_isolated_leak"]


def test_other_outcomes_stand(run_pytest):
    done, outcomes = run_pytest("""
        @soaked
        def test_wrong():
            print("shown once")
            assert 1 == 2

        @soaked
        @pytest.mark.xfail(reason="a known leak", strict=True)
        def test_known():
            faults.allocate(64, 0)

        @soaked
        def test_crash():
            ctypes.string_at(0)

        @pytest.mark.leakhunt(iterations=10)
        def test_too_short():
            pass

        @pytest.mark.leakhunt(iteratons=10)
        def test_misspelt():
            pass
    """)
    assert "assert 1 == 2" in outcomes["test_wrong"]
    assert done.stdout.count("\nshown once") == 1
    assert outcomes["test_known"].startswith("skipped: a known leak")
    assert "Segmentation fault" in outcomes["test_crash"]
    assert outcomes["test_too_short"].startswith("failure: A run of 10 iterations is too short")
    assert "Did you mean iterations?" in outcomes["test_misspelt"]


@pytest.mark.long
def test_a_sweep_skips_what_it_cannot_judge(run_pytest):
    done, outcomes = run_pytest(
        """
        def test_clean():
            sorted(range(100))

        def test_leak():
            faults.allocate(32, 0)

        def test_once_only(tmp_path):
            (tmp_path / "folder").mkdir()
        """,
        "--leakhunt",
    )
    assert done.returncode == 1
    assert outcomes["test_clean"] == "passed"
    assert "B an iteration at test_it.py:9" in outcomes["test_leak"]
    assert outcomes["test_once_only"].startswith("skipped: leakhunt: it cannot be repeated")


def test_a_soaked_test_counts_towards_coverage(run_pytest, tmp_path):
    (tmp_path / "app.py").write_text("def used():\n    return 1\ndef unused():\n    return 2\n")
    done, _ = run_pytest(
        "@soaked\ndef test_it():\n    import app\n    app.used()",
        *("--cov=app", "--cov-branch", "--cov-report=json"),
    )
    assert done.returncode == 0, done.stdout
    measured = json.loads((tmp_path / "coverage.json").read_text())["files"]["app.py"]
    assert (measured["executed_lines"], measured["missing_lines"]) == ([1, 2, 3], [4])


def test_unmarked_tests_run_here_and_load_nothing(run_pytest, tmp_path):
    (tmp_path / "test_later.py").write_text("def test_in_another_module():\n    pass\n")
    done, outcomes = run_pytest("""
        @pytest.fixture(scope="module")
        def shared():
            yield

        def test_plain(shared):
            assert "libleakhunt-probe" not in open("/proc/self/maps").read()
            # These are the plugin, and the four packages that it lies in.
            assert sum(name.startswith("leakhunt") for name in sys.modules) == 5

        @soaked
        def test_last_of_its_module(shared):
            pass
    """)
    assert done.returncode == 0, done.stdout
    assert len(outcomes) == 3
    assert not (tmp_path / "leakhunt-runs").exists()
