"""Stored folders open in every later release, and damaged or hostile ones are refused by name.

Never regenerate what is in stored/: it stands for the folders that users have kept.
"""

import json
import os
import re
import shutil
from pathlib import Path

import msgspec
import pytest
from fuzz_reader import STORED, openings_of_result, openings_of_run, trial

import leakhunt
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.gate import Budgets, apply_gate
from leakhunt._internal.model.bisection import Bisection
from leakhunt._internal.model.comparison import Comparison
from leakhunt._internal.report.bisection import render_bisection_html
from leakhunt._internal.report.comparison import render_comparison_page
from leakhunt._internal.report.exports.ci import render_annotations
from leakhunt._internal.user_files import MOST_GENERATED_BYTES
from leakhunt._internal.workflows.bisection.trials import BisectFolder, reopen_or_clear
from leakhunt._internal.workflows.gate.gate import open_plan
from leakhunt._internal.workflows.outcome import open_run

RUN_FOLDERS = (
    *("format-1", "command-1", "attach-1"),
    *("plan-1/cells/leaky/system", "compare-1/soaks/new", "bisect-1/releases/1.1/run"),
)


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / "folder")


def test_a_soak_of_format_1_opens_whole():
    (run,) = open_run(STORED / "format-1").result.runs
    python, native = run.findings
    assert (python.kind, python.holder, python.place.line) == ("python", ["stored.KEPT (list)"], 9)
    assert (native.kind, native.retention, native.per_iteration) == ("native", "lost", 48)
    assert native.place.source == "libc.malloc(48)"
    assert (run.status, run.iterations, len(run.latency)) == ("completed", 300, 1)


def test_a_command_of_format_1_opens_whole():
    result = open_run(STORED / "command-1").result
    shell, program = result.runs
    assert (shell.name, shell.verdict, program.counted_by) == ("sh -c", "clean", "clock")
    assert program.findings[0].place.source == "if (leaked_bytes) last = malloc(leaked_bytes);"
    assert (result.commands[0].status, result.commands[0].exit_status) == ("completed", -15)


def test_a_watch_of_format_1_opens_whole():
    for path in ("attach-1", "attach-1/result.json"):
        (run,) = leakhunt.load(STORED / path).to_dict()["runs"]
        (finding,) = run["findings"]
        assert (run["name"], finding["kind"], finding["targets"]) == (
            "holder.py",
            "fd",
            ["/dev/null"],
        )
        assert finding["per_hour"] == pytest.approx(165_000, rel=0.02)


def test_a_plans_folder_of_format_1_opens_whole():
    result = open_plan(STORED / "plan-1").result
    assert [(cell.name, cell.exit_status) for cell in result.cells] == [("leaky", 1), ("clean", 0)]
    again = [leakhunt.load(STORED / "plan-1" / cell.folder).verdict for cell in result.cells]
    assert again == [run.verdict for run in result.runs] == ["leak", "clean"]
    assert leakhunt.gate(STORED / "plan-1/cells/leaky/system", baseline=STORED / "plan-1").passed


def test_a_comparison_of_format_1_opens_whole():
    folder = STORED / "compare-1"
    result = msgspec.json.decode((folder / "result.json").read_bytes(), type=Comparison)
    assert "leaky.py" in render_comparison_page(result)
    again = leakhunt.compare(folder / "soaks/base", folder / "soaks/new")
    assert again.verdict == result.verdict == "regression"
    with pytest.raises(UsageError, match=r"compare-1 has no run\.json"):
        open_run(folder)


def test_a_bisect_of_format_1_opens_whole(copy):
    folder, said = copy("bisect-1"), []
    result = msgspec.json.decode((folder / "result.json").read_bytes(), type=Bisection)
    assert "lib 1.1 brought the leak" in render_bisection_html(result)
    fingerprint = json.loads((folder / "bisect.json").read_text())["fingerprint"]
    with BisectFolder(folder, fingerprint, said.append) as resumed:
        runs = [resumed.run_folder(version) for version in ("1.0", "1.1")]
    for run in runs:
        (run / "report.html").touch()  # the fixtures leave the pages out, for their size
    assert [reopen_or_clear(run).result.verdict for run in runs] == ["clean", "leak"]
    assert said == [f"Resuming from {folder}."]


def cuts_of(path):
    """Leaves the file cut at every byte near its ends, and at a hundred between."""
    whole = path.read_bytes()
    size = len(whole.rstrip())
    lengths = {*range(40), *range(0, size, 1 + size // 100), *range(size - 40, size)}
    for length in sorted((each for each in lengths if 0 <= each < size), reverse=True):
        os.truncate(path, length)
        yield
    path.write_bytes(whole)


@pytest.mark.parametrize("name", RUN_FOLDERS)
def test_a_run_that_is_cut_anywhere_opens_or_is_refused_by_name(copy, name):
    folder = copy(name)
    verdict = open_run(folder).result.verdict
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        if path.name in ("run.json", "recording.json"):
            for _ in cuts_of(path):
                with pytest.raises(UsageError, match=re.escape(f"{path} is damaged")):
                    open_run(folder)
        else:
            os.truncate(path, path.stat().st_size // 2)
    assert open_run(folder).result.verdict == verdict


@pytest.mark.parametrize("name", ["plan-1/result.json", "gate-1/baseline.json"])
def test_a_result_that_is_cut_anywhere_is_refused_by_name(copy, name):
    path = copy(Path(name).parent) / Path(name).name
    for _ in cuts_of(path):
        with pytest.raises(UsageError, match=re.escape(str(path))):
            leakhunt.load(path)


@pytest.mark.parametrize("packages", [None, {"1.0": {"a==1\n-e ./theirs\nb": "1"}}])
def test_a_bisect_sets_aside_a_state_that_is_cut_or_would_instruct_uv(copy, packages):
    folder, said = copy("bisect-1"), []
    state = json.dumps({"fingerprint": "same", "packages": packages})
    (folder / "bisect.json").write_text(state if packages else state[:20])
    with BisectFolder(folder, "same", said.append) as resumed:
        assert resumed.packages_of("1.0") == {}
    assert "bisect.json is damaged" in said[0]
    assert open_run(folder / "earlier-1/releases/1.1/run").result.verdict == "leak"


def refusals(folder):
    """Of each way to open a copy of plan-1, or of a run."""
    is_plan = (folder / "cells").exists()
    for opening in openings_of_result(folder) if is_plan else openings_of_run(folder):
        with pytest.raises(UsageError) as refusal:
            opening()
        yield str(refusal.value)


@pytest.mark.parametrize(
    ("name", "file", "newer"), [("format-1", "run.json", 3), ("plan-1", "result.json", 2)]
)
def test_a_newer_format_is_refused_whatever_else_has_changed(copy, name, file, newer):
    folder = copy(name)
    (folder / file).write_text(json.dumps({"format": newer, "runs": 7}))
    for message in refusals(folder):
        assert f"{folder / file} has format {newer}" in message
        assert "Upgrade leakhunt" in message


def link_to_device(path):
    path.symlink_to("/dev/zero")


def link_to_itself(path):
    path.symlink_to(path.name)


def huge(path):
    path.touch()
    os.truncate(path, 4 * MOST_GENERATED_BYTES)  # it is sparse


def nested(path):
    path.write_text('{"format": 1, "unknown": ' + "[" * 200_000 + "]" * 200_000 + "}")


@pytest.mark.parametrize(
    "put", [os.mkfifo, link_to_device, link_to_itself, huge, nested, Path.mkdir]
)
@pytest.mark.parametrize(
    "name", ["format-1/run.json", "format-1/processes/20806-0/recording.json", "plan-1/result.json"]
)
def test_what_is_no_file_of_ours_is_refused_in_every_way(copy, name, put):
    first, _, rest = name.partition("/")
    folder = copy(first)
    (folder / rest).unlink()
    put(folder / rest)
    assert all(Path(rest).name in message for message in refusals(folder))


@pytest.mark.parametrize("name", ["../../elsewhere", "/etc", "a\0b", "", "20806-0"])
def test_a_process_is_a_folder_of_the_run_and_is_not_named_without_end(copy, name):
    path = copy("format-1") / "run.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"processes": ["20806-0", *[name] * 100]})
    )
    with pytest.raises(UsageError, match=r"run\.json is damaged"):
        open_run(path.parent)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("format-1", lambda it: it.update(frames=[])),
        ("format-1", lambda it: it.update(samples_dropped=10**30)),
        ("format-1", lambda it: it["history"]["class_bytes"].popitem()),
        ("format-1", lambda it: it["sites"][0].update(inspection={"room_factor": 2})),
        ("format-1", lambda it: it["sites"][0].update(stack=[0] * 100_000)),
        ("format-1", lambda it: it["sites"][0].update(kind="gpu")),
        ("attach-1", lambda it: it.update(counted_by="loop")),
        (
            "attach-1",
            lambda it: it["watch"].update(totals={"levels": {"a": []}, "floors": {"a": []}}),
        ),
        ("attach-1", lambda it: it["watch"].update(threads={"seconds": list(range(100_000))})),
        ("attach-1", lambda it: it.update(allocator="another")),
    ],
)
def test_what_cannot_have_been_measured_is_refused(copy, name, damage):
    folder = copy(name)
    (path,) = folder.rglob("recording.json")
    content = json.loads(path.read_text())
    damage(content)
    path.write_text(json.dumps(content))
    with pytest.raises(UsageError, match=r"\.json is damaged"):
        open_run(folder)


def test_a_name_that_no_file_can_have_is_left_out_of_annotations(copy):
    folder = copy("format-1")
    (path,) = folder.rglob("recording.json")
    path.write_text(path.read_text().replace("stored.py", "sto\\u0000red.py"))
    annotations = render_annotations(apply_gate(open_run(folder).result, Budgets()), Path("/"))
    assert ("::error" in annotations, "file=" in annotations) == (True, False)


def test_damage_that_still_parses_gives_a_report_or_a_refusal(tmp_path):
    outcomes = [trial(seed, tmp_path) for seed in range(20)]
    assert min(outcomes.count("opened"), outcomes.count("refused")) > 2
