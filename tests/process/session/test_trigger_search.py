"""The search for the requests that leak, against real servers."""

import json
import sys

import pytest
from long_cases import long_case
from places import PROGRAMS
from services import flags_to_serve, write_traffic

import leakhunt

GUILTY = [{"file": "traffic.jsonl", "line": line, "name": None} for line in (15, 30, 45)]
RERANK = "POST /models/7/rerank"


@pytest.fixture
def hunt(run_json, free_port, tmp_path):
    """Returns the first finding of each process that leaks."""
    write_traffic(tmp_path / "traffic.jsonl")

    def run(framework, fault, *flags, iterations=1800):
        status, result = run_json(
            *("--url", f"http://127.0.0.1:{free_port}", "--requests", "traffic.jsonl"),
            *("--iterations", iterations, *flags, *flags_to_serve(framework, free_port, fault)),
        )
        assert (status, result["verdict"]) == (0, "leak")
        assert result["commands"][0]["requests"]["sent"] == iterations
        return [each["findings"][0] for each in result["runs"] if each["findings"]]

    return run


@pytest.mark.parametrize(
    ("framework", "fault"),
    [
        long_case("flask", "tokens"),
        ("aiohttp", "descriptor"),
        long_case("fastapi", "failure"),
        long_case("fastapi", "text"),
        long_case("aiohttp", "cached"),
        long_case("aiohttp", "uneven"),
        long_case("starlette", "later"),
        long_case("django", "native"),
        long_case("recycled flask", "native"),
    ],
)
def test_the_guilty_lines_are_named(hunt, framework, fault):
    for finding in hunt(framework, fault, iterations=3600 if "flask" in framework else 1800):
        trigger = finding["trigger"]
        assert (trigger["routes"], trigger["inputs"]) == ([RERANK], GUILTY), trigger["text"]
        assert (trigger["on_failure"], trigger["is_complete"]) == (fault == "failure", True)


def test_the_reports_show_the_trigger_and_its_requests_can_be_sent_again(
    hunt, cli, run_json, tmp_path, free_port, open_page
):
    (finding,) = hunt("fastapi", "native")
    text = finding["trigger"]["text"]
    assert text == (
        f"Only {RERANK} leaks: 3 of its 20 inputs, lines 15, 30 and 45, 2.93 KiB each. "
        "They are the three longest."
    )
    assert finding["per_iteration"] == pytest.approx(3 * 3000 / 60, rel=0.1)
    assert text in " ".join(cli("report", "out").stdout.split())
    assert text in cli("report", "out", "--format", "markdown").stdout.replace("\\", "")
    page = open_page((tmp_path / "out/report.html").read_text())
    line, trigger = page.get_by_text("libc.malloc(3000)").first, page.locator(".trigger")
    assert trigger.inner_text().endswith(text)
    assert 0 < trigger.bounding_box()["y"] - line.bounding_box()["y"] < 400
    assert [each.line for each in leakhunt.load(tmp_path / "out").findings[0].trigger.inputs] == [
        15,
        30,
        45,
    ]
    assert not any(b"word word" in each.read_bytes() for each in tmp_path.glob("out/**/*.*"))

    lines = (tmp_path / "traffic.jsonl").read_text().splitlines(keepends=True)
    assert cli("report", "out", "--output", "guilty.jsonl").returncode == 0
    assert (tmp_path / "guilty.jsonl").read_text() == "".join(lines[14:45:15])
    assert "holds all of your requests" in cli("report", "out", "--output", "traffic.jsonl").stderr
    (tmp_path / "traffic.jsonl").write_text("".join(lines[1:]))
    assert "has changed since the run" in cli("report", "out", "--format", "requests").stderr
    (tmp_path / "traffic.jsonl").unlink()
    assert "which is not here" in cli("report", "out", "--format", "requests").stderr


@pytest.fixture
def drive_plain_server(cli, free_port, tmp_path):
    def run(*flags):
        done = cli(
            *("run", "--json", "--out", "out", "--url", f"http://127.0.0.1:{free_port}", *flags),
            *("--iterations", 600, "--", sys.executable, PROGRAMS / "routes_server.py", free_port),
        )
        (run,) = json.loads(done.stdout)["runs"]
        return run, len((tmp_path / "received.jsonl").read_text().splitlines())

    return run


def test_the_guilty_entries_of_a_har_file_are_written_as_lines(drive_plain_server, cli, tmp_path):
    body = {"postData": {"mimeType": "text/csv", "text": "a,b"}}
    requests = [
        {"method": "PUT", "url": f"https://example.org/{it}?q=1"} for it in ("fine", "leaky")
    ]
    har = {"log": {"entries": [{"request": each | body} for each in requests]}}
    (tmp_path / "saved.har").write_text(json.dumps(har))
    run, _ = drive_plain_server("--requests", "saved.har")
    assert (
        run["findings"][0]["trigger"]["text"]
        == "Only PUT /leaky leaks: in every request, 400 B each."
    )
    assert json.loads(cli("report", "out", "--format", "requests").stdout) == {
        "method": "PUT",
        "path": "http://localhost/leaky?q=1",
        "headers": {"Content-Type": "text/csv"},
        "body": "a,b",
    }


@pytest.mark.parametrize("budget", ["off", "0.001s"])
def test_without_time_for_a_search_nothing_more_is_sent(drive_plain_server, cli, tmp_path, budget):
    (tmp_path / "two.jsonl").write_text('{"path": "/leaky"}\n{"path": "/fine"}')
    run, received = drive_plain_server("--requests", "two.jsonl", "--trigger-search", budget)
    assert (run["verdict"], run["findings"][0]["trigger"], received) == ("leak", None, 601)
    assert any("--trigger-search can raise" in each for each in run["notes"]) == (budget != "off")
    assert "does not know which requests" in cli("report", "out", "--format", "requests").stderr


NAMED_INPUTS = """
    def leakhunt_inputs(state):
        return [f"{size} words" for size in range(20)]
    def step(state, i):
        faults.allocate(208, not ({leaks}))
"""


def test_a_scenario_that_names_its_inputs_is_told_which_leak(soak):
    (finding,) = soak(NAMED_INPUTS.replace("{leaks}", "i % 20 in (3, 11)")).findings
    assert [each.name for each in finding.trigger.inputs] == ["3 words", "11 words"]
    assert finding.trigger.text == "2 of the 20 inputs leak: 3 words and 11 words, 208 B each."


def test_a_count_in_step_with_a_scenarios_inputs_blames_none(soak):
    source = "\n    import itertools; calls = itertools.count()" + NAMED_INPUTS
    (finding,) = soak(source.replace("{leaks}", "next(calls) % 20 == 3")).findings
    assert (finding.trigger.inputs, finding.trigger.basis) == ([], "iterations")


@pytest.mark.parametrize("ending", [long_case("1 / 0"), "__import__('os').abort()"])
def test_a_scenario_that_dies_in_the_search_keeps_its_verdict(soak, ending):
    run = soak(NAMED_INPUTS.replace("{leaks}", f"i % 20 == 3 if i < 6020 else {ending}"))
    assert (run.verdict, run.iterations, run.findings[0].trigger.inputs) == ("leak", 6000, [])
    assert any(each.startswith("The search for the inputs that leak ended") for each in run.notes)


@pytest.mark.parametrize(
    ("leaks", "words"),
    [
        (
            "i % 16 in (3, 7)",
            " only where i % 16 is 3 or 7, such as ",
        ),
        ("hash(str(i)) % 50 == 0", ", such as "),
        ("True", None),
    ],
)
def test_any_scenario_is_told_which_iterations_leaked(soak, leaks, words):
    (finding,) = soak(f"def step(state, i):\n    faults.allocate(208, not ({leaks}))").findings
    assert words in finding.trigger.text if words else finding.trigger is None
