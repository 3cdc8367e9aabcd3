"""A kind of memory that is only declared and listed reaches the result, the gate and the page."""

import csv
import io
import re

import pytest

import leakhunt
from leakhunt._internal.cli.main import command_line
from leakhunt._internal.model.domains import DOMAINS, Domain
from leakhunt._internal.model.units import KIB
from leakhunt._internal.sources.probe import recorder
from leakhunt._internal.sources.trail import Sample, Source
from leakhunt._internal.store.folder import load_run

SCENARIO = """
    import time

    def step(state, i):
        with open({path!r}, "r+b") as file:
            file.seek(0, {whence})
            file.write(bytes(10_000))
        time.sleep(0.01)
"""


@pytest.fixture
def gate(monkeypatch, tmp_path, write_scenario):
    folder = tmp_path / "scratch"
    folder.mkdir()
    (folder / "log").write_bytes(bytes(10_000))

    class FolderSource(Source):
        kind = "folder"

        def __init__(self, pid):
            pass

        def read(self):
            return Sample(sum(each.stat().st_size for each in folder.iterdir()), names=["scratch"])

    domain = Domain("folder", "scratch files", is_resident=False, least_growth=64 * KIB)
    monkeypatch.setitem(DOMAINS, "folder", domain)
    monkeypatch.setattr(recorder, "SOURCES", [*recorder.SOURCES, FolderSource])

    def gate(appends):
        source = SCENARIO.format(path=str(folder / "log"), whence=2 * appends)
        return leakhunt.gate(write_scenario(source), iterations=500, out=tmp_path / "run")

    return gate


def test_a_folder_that_fills_is_a_leak_everywhere(gate, capsys, open_page):
    result = gate(appends=True)
    (leak,) = result.findings
    assert (result.exit_status, leak.kind) == (1, "folder")
    assert leak.per_iteration == pytest.approx(10_000, rel=0.1)
    assert "of scratch files an iteration" in result.runs[0].summary
    assert {check.name: check.outcome for check in result.checks} == {"leak": "failed"}
    assert leakhunt.gate(result.folder, max_leak="20KiB")

    def report(*flags):
        capsys.readouterr()
        command_line(["report", str(result.folder), *flags], standalone_mode=False)
        return capsys.readouterr().out

    assert "(scratch files)" in report("--explain")
    rows = list(csv.DictReader(io.StringIO(report("--format", "csv", "--timeline"))))
    assert int(rows[-1]["folder_memory"]) == pytest.approx(5_000_000, rel=0.1)

    page = open_page((result.folder / "report.html").read_text())
    assert "of scratch files" in page.inner_text("h1")
    assert re.search(r"Scratch files\s+4\.\d+ MiB", page.inner_text("#folder-memory-chart"))
    assert "MiB" in page.inner_text(".evidence .level")


def test_a_file_that_is_overwritten_is_clean(gate):
    result = gate(appends=False)
    assert (result.passed, result.verdict) == (True, "clean")
    assert load_run(result.folder).recordings[0].series["folder"].peak == 10_000
