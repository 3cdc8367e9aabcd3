"""Cells side by side, resuming, the files that a cell rests on, and timings under contention."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.cells import files
from leakhunt._internal.workflows.cells.files import CellFiles
from leakhunt._internal.workflows.cells.runners import (
    ParallelRunner,
    PlannedCell,
    local_runner,
    share_out,
)

PROJECT = {
    "app/s.py": "import helper, json\nfrom pkg import x\nHERE / 'data' / 'a.txt'\n{'logs': 1}",
    "app/helper.py": "import deeper\nload('model')",
    "app/deeper.py": "from loose import model\ntype Later[T] = (a later syntax)",
    "app/loose.py": "import plain.model, on_the_path",
    "app/plain/model.py": "from . import beside",
    "app/plain/beside.py": "",
    "src/on_the_path.py": "",
    "app/pkg/__init__.py": "",
    "app/pkg/table.csv": "",
    "app/data/a.txt": "",
    "model/weights.bin": "",
    "texts.csv": "",
    "extra/kept.txt": "",
}
BYSTANDERS = ("app/other.py", "app/data/b.txt", "app/logs/1.txt", "model/.git/HEAD")


@pytest.fixture
def cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "src")
    for name, text in (PROJECT | dict.fromkeys(BYSTANDERS, "")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    parameters = {"texts": "texts.csv", "separator": "/"}
    options = SoakOptions(scenario="app/s.py", allocators=("system",), parameters=parameters)
    return PlannedCell("s", "cells/s/system", options, None, (Path("extra"),))


def test_a_cell_rests_on_the_files_that_it_names_and_no_others(cell):
    found = {os.path.relpath(file) for each in CellFiles().groups(cell) for file in each.files}
    assert found == PROJECT.keys()
    seen = {CellFiles().fingerprint(cell)}
    for name in (*BYSTANDERS, *PROJECT):
        with open(name, "a") as file:
            file.write("\n")
        seen.add(CellFiles().fingerprint(cell))
    assert len(seen) == 1 + len(PROJECT)
    for change in ({"threads": 2}, {"environment": {"A": "1"}}, {"iterations": 9}):
        assert (
            CellFiles().fingerprint(replace(cell, options=replace(cell.options, **change)))
            not in seen
        )
    installed = replace(cell, options=replace(cell.options, scenario="json.tool"))
    assert CellFiles().fingerprint(installed) is None


def test_what_is_over_the_limit_stays(cell, monkeypatch):
    monkeypatch.setattr(files, "MOST_SENT_BYTES", 1000)
    Path("texts.csv").write_bytes(bytes(1001))
    staying = [each.paths for each in CellFiles().groups(cell) if each.stays]
    assert staying == [(Path("texts.csv").absolute(),)]


def test_jobs_get_equal_shares_and_never_share_a_core():
    assert share_out([0, 1, 2, 4, 5], 2) == [[0, 1], [2, 4]]
    remarks = []
    assert isinstance(local_runner(10_000, remarks.append), ParallelRunner)
    assert f"cells run {len(os.sched_getaffinity(0))} at a time" in remarks[0]
