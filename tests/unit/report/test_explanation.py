"""`leakhunt report RUN --explain`."""

import shutil

import pytest
from click.testing import CliRunner
from places import STORED

from leakhunt._internal.cli.report import report
from leakhunt._internal.errors import UsageError
from leakhunt._internal.report.json import render_json
from leakhunt._internal.workflows.gate.gate import open_plan
from leakhunt._internal.workflows.outcome import open_run


def explained(folder, *flags):
    done = CliRunner().invoke(report, [str(folder), "--explain", *flags], catch_exceptions=False)
    return " ".join(done.output.split())


def test_each_finding_has_its_rule_and_figures():
    text = explained(STORED / "format-1")
    assert 'LEAK stored.py, under system Decided leak, by the rule "leak"' in text
    assert 'stored.py:8 (native memory) Decided growing, by the rule "age"' in text
    assert "times that it left live blocks: 299 (threshold 16)" in text


@pytest.mark.parametrize(
    ("folder", "words"),
    [("command-1", "length: 1.06 s (threshold 500 ms)"), ("attach-1", "544 (threshold 20)")],
)
def test_a_run_by_the_clock_shows_no_iterations(folder, words):
    text = explained(STORED / folder)
    assert words in text
    assert "iteration" not in text


def test_a_plan_is_explained_by_cell(tmp_path):
    assert "Use --explain on cells/leaky/system" in explained(STORED / "plan-1")
    folder = shutil.copytree(STORED / "plan-1", tmp_path / "plan")
    result = open_plan(folder).result
    result.runs = [open_run(folder / cell.folder).result.runs[0] for cell in result.cells]
    (folder / "result.json").write_text(render_json(result))
    assert 'CLEAN clean, under system Decided clean, by the rule "no-growth"' in explained(folder)


def test_a_format_is_refused_with_the_way_to_get_data():
    with pytest.raises(UsageError, match="use --format json alone"):
        explained(STORED / "format-1", "--format", "html")
