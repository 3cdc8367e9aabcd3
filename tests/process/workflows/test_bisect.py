"""`leakhunt bisect` as a user runs it, with uv and an index of tiny releases."""

import json
import signal
import subprocess
import sys
import sysconfig
import time

import pytest
from package_index import isolate_settings, serve_index, write_wheel
from places import STAND_INS

# djl_python, and the numpy that it needs.
DJL = f"{STAND_INS}:{sysconfig.get_path('purelib')}"
LOGIN = "reader:swordfish"
SCENARIO = """import lib
def step(state, i):
    lib.process()
    lib.report()
"""
LIBRARY = """import ctypes, os, time
malloc = ctypes.CDLL(None).malloc
{start}
def {name}(): {parse}
def _fetch(): {fetch}
def process(): {name}(); _fetch()
def report(): {report}
"""
LEAK = "malloc(64)"
# While the file that GATE names exists, a soak of the release waits, so that it can be stopped.
WAIT = """
if os.path.exists(gate := os.environ.get("GATE", "")):
    open(gate + ".reached", "w").close()
    while os.path.exists(gate): time.sleep(0.02)
"""


def library(name="_parse", parse="pass", fetch="pass", report="pass", start=""):
    return LIBRARY.format(name=name, parse=parse, fetch=fetch, report=report, start=start)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    wheels = folder / "wheels"
    for version, source, requires in (
        # Either side of the leak from _parse has others: from another function, on another line.
        ("1.0", library(report=LEAK), ["helper<2", "steady"]),
        ("1.1", library(fetch=LEAK), ["helper<2", "steady"]),
        ("1.2", library(parse=LEAK), []),
        ("1.3rc1", library(parse=LEAK), []),
        ("1.3", library(name="_read", parse=LEAK), ["helper", "steady"]),
        ("1.4", library(parse=LEAK, report=LEAK), ["helper", "steady>=1"]),
        ("2.0", library(parse=LEAK), []),
        ("2.1", library(), ["absent"]),
        ("2.2", library(start="os.abort()"), []),
        ("2.3", library(), []),
        ("3.0", library(), []),
        ("3.1", library(start=WAIT), []),
        ("3.2", library(start="bytes(range(256)) * (400 * 1024 + os.getpid() % 2)"), []),
    ):
        write_wheel(wheels, "lib", version, source, requires)
    for version in ("1.0", "2.0"):
        write_wheel(wheels, "helper", version)
        write_wheel(wheels, "steady", version)
    with serve_index(wheels, yanked={"lib-1.2"}, login=LOGIN) as url:
        yield folder, url.replace("//", f"//{LOGIN}@")


@pytest.fixture(autouse=True)
def settings(index, monkeypatch, tmp_path):
    folder, url = index
    isolate_settings(monkeypatch, folder)
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    (tmp_path / "scenario.py").write_text(SCENARIO)


def command(good, bad, *more):
    ends = ["--good", good, "--bad", bad]
    return ["bisect", "scenario.py", "--package", "lib", *ends, "--iterations", "3000", *more]


def outcomes(result):
    return {each["version"]: each["outcome"] for each in result["trials"]}


def test_it_follows_one_leak_to_the_release_that_brought_it(cli, tmp_path, index):
    (tmp_path / "pins.txt").write_text(f"--index-url {index[1]}\nlib==1.4\nsteady<2\n")
    done = cli(*command("1.0", "1.4", "-r", "pins.txt", "--out", "out"))
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert outcomes(result) == {
        "1.0": "good",
        "1.1": "good",
        "1.2": "yanked",
        "1.3rc1": "pre-release",
        "1.3": "bad",
        "1.4": "bad",
    }
    assert result["boundary"] == {
        "good": "1.1",
        "bad": "1.3",
        "release": "1.3",
        "untried": ["1.2", "1.3rc1"],
        "moved": [{"package": "helper", "good": "1.0", "bad": "2.0"}],
        "pin": "lib==1.1",
    }
    page = (tmp_path / "out/report.html").read_text()
    for words in ("lib 1.3 brought the leak.", "lib.process()", "1.2: yanked", "lib==1.1"):
        assert words in done.stdout
        assert words in page
    assert "helper is 1.0 with 1.1 and 2.0 with 1.3" in done.stdout
    assert 'href="releases/1.3/run/report.html"' in page
    assert cli("report", "out/releases/1.3/run", "--format", "json").returncode == 0
    stored = [each for it in (tmp_path / "out", index[0] / "cache") for each in it.rglob("*")]
    assert not [it for it in stored if it.is_file() and b"swordfish" in it.read_bytes()]
    assert "swordfish" not in done.stdout + done.stderr


def test_broken_releases_at_a_fix_make_the_answer_a_range(cli):
    done = cli(*command("2.3", "2.0", "--json"))
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["seeks"]) == (0, "range", "fix")
    assert outcomes(result) == {
        "2.0": "bad",
        "2.1": "uninstallable",
        "2.2": "failed",
        "2.3": "good",
    }
    assert "absent" in result["trials"][1]["reason"]
    assert result["summary"] == "A release of lib from 2.1 to 2.3 fixed the leak."
    assert result["boundary"]["pin"] == "lib>=2.3"


@pytest.mark.parametrize(
    ("good", "bad", "status", "words"),
    [
        ("1.3", "2.0", 2, "--good is 1.3, but it has the same leak"),
        ("2.0", "2.3", 2, "--bad is 2.3, but nothing leaked in 3,000 iterations"),
        ("2.0", "2.1", 2, "--bad is 2.1, but it does not install"),
        ("2.0", "2.2", 3, "--bad is 2.2, but the scenario fails with it"),
    ],
)
def test_both_ends_are_checked_first(cli, good, bad, status, words):
    done = cli(*command(good, bad))
    assert done.returncode == status
    assert words in done.stdout


def test_a_soak_too_short_to_tell_is_lengthened(cli):
    result = json.loads(cli(*command("1.1", "1.3", "--iterations", "20", "--json")).stdout)
    assert result["status"] == "found"
    assert all(each["iterations"] >= 1000 for each in result["trials"] if each["run"])


def test_a_djl_model_is_bisected_with_its_requests(cli, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.py").write_text(
        "import lib\nfrom djl_python import Output\n"
        "def handle(inputs):\n    lib.process()\n    return Output().add('done')"
    )
    (tmp_path / "request.json").write_text("{}")
    arguments = command("1.1", "1.3", "--input", "request.json", "--env", f"PYTHONPATH={DJL}")
    assert "lib 1.3 brought the leak" in cli("bisect", "model", *arguments[2:]).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_same_command_resumes_a_bisect_of_the_peak(cli, tmp_path, monkeypatch, number):
    gate = tmp_path / "gate"
    gate.touch()
    monkeypatch.setenv("GATE", str(gate))
    arguments = command("3.0", "3.2", "--max-peak", "80MiB", "--out", "out", "--json")
    with subprocess.Popen(
        [sys.executable, "-m", "leakhunt", *arguments], cwd=tmp_path, stdout=subprocess.PIPE
    ) as first:
        try:
            while not gate.with_suffix(".reached").exists():
                assert first.poll() is None
                time.sleep(0.02)
            if number == signal.SIGKILL:
                assert "Another bisect is running in out" in cli(*arguments).stderr
            first.send_signal(number)
        finally:
            gate.unlink()
        printed = first.communicate()[0]
    if number != signal.SIGKILL:
        assert (first.returncode, json.loads(printed)["status"]) == (130, "interrupted")
        assert outcomes(json.loads(printed)) == {"3.0": "good", "3.2": "bad"}
    ends = {it: it.read_bytes() for it in tmp_path.glob("out/releases/3.[02]/run/run.json")}
    result = json.loads(cli(*arguments).stdout)
    assert result["summary"] == "lib 3.2 took the peak over 80 MiB."
    assert outcomes(result)["3.1"] == "good"
    assert [it.read_bytes() == content for it, content in ends.items()] == [True, True]


def test_nothing_is_reused_or_lost_after_a_change(cli, tmp_path):
    arguments = command("1.4", "2.0", "--out", "out")
    assert "it has the same leak" in cli(*arguments).stdout
    (tmp_path / "scenario.py").write_text(SCENARIO.replace("lib.process()", "pass"))
    assert "--bad is 2.0, but nothing leaked" in cli(*arguments).stdout
    assert "in 2,000 iterations" in cli(*arguments, "--iterations", "2000").stdout
    assert "the same leak" in (tmp_path / "out/earlier-1/result.json").read_text()


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["--good", "latest"], "--good: 'latest' is not a version"),
        (["--good", "1.4.0"], "are both"),
        (["--package", "lib==1.4"], "is not a package's name"),
        (["-r", "absent.txt"], "Cannot read absent.txt"),
        (["--duration", "1m"], "not both"),
        (["--out", "scenario.py"], "Cannot create the folder"),
    ],
)
def test_wrong_input_is_refused_before_anything_is_written(cli, tmp_path, more, words):
    done = cli(*command("1.0", "1.4", *more))
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert [each.name for each in tmp_path.iterdir()] == ["scenario.py"]
