"""`leakhunt run --url` on real servers."""

import json
import sys
from pathlib import Path

import pytest
from places import ROOT

from leakhunt._internal.workflows.starting.demo import find_model

FOR_EVER = 10**9


@pytest.fixture
def drive(run_json, free_port, tmp_path):
    def run(*flags, leak=0, life=FOR_EVER, bodies=("fine",), path="predict", command="run"):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, bodies)))
        server = (sys.executable, ROOT / "tests/programs/prefork_server.py", free_port, leak, life)
        url = f"http://127.0.0.1:{free_port}/{path}"
        return run_json("--url", url, "--input", "in.jsonl", *flags, "--", *server, command=command)

    return run


def test_requests_are_counted_and_their_secrets_not_stored(drive, tmp_path):
    status, result = drive(
        *("--iterations", 2000, "--header", "authorization: Bearer open-sesame"),
        leak=80,
        bodies=("fine", "fine", "bad", "moved"),
        path="predict?key=hidden-in-the-query",
    )
    requests = result["commands"][0]["requests"]
    assert (status, requests["sent"]) == (0, 2000)
    assert requests["failures"] == {"500 Internal Server Error": 500, "302 Found": 500}
    master, *workers = result["runs"]
    assert (master["verdict"], {each["counted_by"] for each in workers}) == (
        "clean",
        {"own-requests"},
    )
    assert sum(each["iterations"] for each in workers) == pytest.approx(2001, abs=50)
    for worker in workers:
        (finding,) = worker["findings"]
        assert finding["place"]["source"] == "libc.malloc(LEAKED_BYTES)"
        assert finding["per_iteration"] == pytest.approx(80, rel=0.05)
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert b"open-sesame" not in path.read_bytes()
        assert b"hidden-in-the-query" not in path.read_bytes()


@pytest.mark.parametrize("leak", [0, 80])
def test_recycled_workers_add_up(drive, leak):
    """Each life is too short to judge, and each begins with a start-up that is no leak."""
    status, result = drive("--iterations", 900, leak=leak, life=30, command="gate")
    master, workers = result["runs"]
    assert (status, master["verdict"]) == (bool(leak), "clean")
    assert workers["workers"] > 20
    assert [each["per_iteration"] for each in workers["findings"]] == [
        pytest.approx(80, rel=0.1)
    ] * bool(leak)


def test_an_idle_master_does_not_pass_for_workers_that_served_too_few(drive):
    status, result = drive("--iterations", 400, leak=80, life=8, command="gate")
    assert (status, result["verdict"]) == (4, "inconclusive")
    assert result["runs"][-1]["advice"].startswith("Let each worker live longer")


def test_workers_that_crash_fail_the_gate(drive):
    bodies = ["fine"] * 299 + ["crash"]
    status, result = drive("--iterations", 1000, bodies=bodies, command="gate")
    reason = "3 of prefork_server.py worker were ended by a signal (Aborted)"
    assert (status, result["commands"][0]["stop_reason"]) == (3, reason)


def test_a_run_of_nothing_but_failures_is_a_failure(drive):
    status, result = drive(path="mistyped", command="gate")
    assert (status, result["runs"][0]["status"]) == (3, "failed")
    assert list(result["commands"][0]["requests"]["failures"]) == ["404 Not Found"]


def test_a_server_that_never_listens(run_json, free_port):
    url = f"http://127.0.0.1:{free_port}/"
    status, result = run_json("--url", url, "--ready-timeout", "3s", "--", "sleep", "100")
    assert (status, result["runs"][0]["status"]) == (3, "stalled")
    assert "not ready in 3 s" in result["runs"][0]["stop_reason"]


@pytest.mark.long
@pytest.mark.parametrize(("route", "leaks"), [("embed", True), ("length", False)])
def test_minilm_under_gunicorn(run_json, free_port, tmp_path, route, leaks):
    texts = [json.dumps({"text": "a word " * count}) for count in range(1, 7)]
    (tmp_path / "texts.jsonl").write_text("\n".join(texts))
    status, result = run_json(
        *("--url", f"http://127.0.0.1:{free_port}/{route}", "--input", "texts.jsonl"),
        *("--iterations", 1200, "--env", "SERVER_LEAK_BYTES=64"),
        *("--env", f"EMBEDDING_MODEL={find_model(print)}", "--", sys.executable, "-m", "gunicorn"),
        *("-w", 2, "-k", "uvicorn_worker.UvicornWorker", "-b", f"127.0.0.1:{free_port}"),
        *(
            "--timeout",
            200,
            "--pythonpath",
            f"{ROOT}/soak,{ROOT}/scenarios",
            "embedding_server:app",
        ),
    )
    master, *workers = result["runs"]
    assert (status, master["name"], master["verdict"]) == (0, "gunicorn", "clean")
    assert workers
    for worker in workers:
        lines = [each["place"]["source"] for each in worker["findings"]]
        assert lines == ["libc.malloc(LEAK_BYTES)  # the planted leak"] * leaks
