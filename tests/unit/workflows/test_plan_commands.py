"""What a plan or a call refuses of a command, before any soak."""

import pytest

import leakhunt
from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.cells.runners import ParallelRunner, Scheduling
from leakhunt._internal.workflows.gate.plan import read_plan

URL = 'url = "http://127.0.0.1:1"'


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (
            'command = "true"\nthreads = 2',
            "plan.toml:3: threads applies only to an entry with a sc",
        ),
        (f'scenario = "a.py"\n{URL}', "plan.toml:3: url applies only to an entry with a command"),
        ('scenario = "a.py"\ncommand = "true"', "both a scenario and a command"),
        ("command = []", "plan.toml:2: command: Give the program and its arguments"),
        ('command = "sh -c \'true"', "No closing quotation"),
        ('command = ["no-such-program"]', "is not a program that can be run"),
        (
            'command = "true"\nrequests = "bad.jsonl"',
            "--requests applies to requests, so it needs --url",
        ),
        (f'command = "true"\nrequests = "bad.jsonl"\n{URL}', "bad.jsonl, line 1: it is not JSON"),
    ],
)
def test_a_wrong_entry(tmp_path, entry, words):
    (tmp_path / "bad.jsonl").write_text("GET /")
    (tmp_path / "plan.toml").write_text(f"[[scenarios]]\n{entry}")
    with pytest.raises(UsageError, match=words):
        read_plan(tmp_path / "plan.toml", {}, {}, print)


def test_a_default_that_no_entry_uses(tmp_path):
    (tmp_path / "plan.toml").write_text('threads = 2\nscenarios = [{command = "true"}]')
    with pytest.raises(UsageError, match=r"plan\.toml:1: threads applies only"):
        read_plan(tmp_path / "plan.toml", {}, {}, print)


def test_commands_never_run_side_by_side(tmp_path):
    (tmp_path / "plan.toml").write_text('scenarios = [{command = "true"}]')
    with pytest.raises(UsageError, match="would share a port"):
        read_plan(tmp_path / "plan.toml", {}, {}, print, Scheduling(ParallelRunner(2)))


def test_a_call_says_which_kind_of_target_a_setting_is_for():
    with pytest.raises(UsageError, match=r"url is for a command\. Give the command as a list"):
        leakhunt.gate("gunicorn app:app", url="http://127.0.0.1:1")
    with pytest.raises(UsageError, match="threads is for a scenario"):
        leakhunt.gate(["true"], threads=2)
