"""The JSON of a result: what old runs give, and what is null where the clock counted."""

import json
import re

import pytest
from places import ROOT, STORED
from scripted import leak, record

import leakhunt
from leakhunt._internal.model.result import Result
from leakhunt._internal.report.json import render_json
from leakhunt._internal.store.published import read_published
from leakhunt._internal.verdict.process import judge

# What release 2dc3a9f gave for each stored run folder. It is never regenerated.
RELEASED = json.loads((ROOT / "tests/released_results.json").read_text())
CORRECTED = re.compile(
    # That release claimed more for a pass than its evidence bore out.
    r".*\.(\w+_visible_\w+: [\d.]+ became [\d.]|summary: 'No leak.* became 'No leak"
    # It also added up a line's kinds of memory at the peak, and let them exceed their heaps.
    r"|peak\.holders\[\d\]\.(amount: \d+ became \d+|kind: 'native' became 'python')"
    # Sentences may be reworded, but a summary keeps its figures and its line.
    r"|advice: .+ became ['\"]\w|summary: '(?P<leak>Leaks .*:\d+).* became '(?P=leak))"
)
TYPES = {"iteration_log.Entry": 0.75, "interval": 0.25}


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for name, each in old.items():
            yield from differences(each, new.get(name, "missing"), f"{path}.{name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for at, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{at}]")
    elif new != (pytest.approx(old, rel=1e-9) if isinstance(old, float) else old):
        yield f"{path}: {old!r} became {new!r}"


@pytest.mark.parametrize("folder", RELEASED)
def test_a_stored_run_gives_the_released_json_but_for_added_fields(folder):
    changed = differences(RELEASED[folder], leakhunt.load(STORED / folder).to_dict())
    assert [each for each in changed if not CORRECTED.match(each)] == []


@pytest.fixture
def published():
    run = judge(record(2000, leak(2000), counted_by="clock"))
    run.findings[0].types = TYPES
    return json.loads(render_json(Result(format=1, verdict="leak", scenario="app", runs=[run])))


def test_ticks_are_null_and_a_type_named_like_them_is_not(published):
    (run,) = published["runs"]
    (finding,) = run["findings"]
    assert finding["types"] == TYPES
    assert {finding[name] for name in ("per_iteration", "interval", "since_iteration")} == {None}
    assert (run["iterations"], run["peak"]["iteration"]) == (None, None)


def test_reading_back_restores_rates_types_and_opinions(published):
    (finding,) = read_published(json.dumps(published)).runs[0].findings
    assert finding.per_iteration == pytest.approx(64)
    assert finding.types == TYPES
    assert finding.opinions[0].rule == "age"


def test_a_baseline_with_a_null_share_still_opens(published):
    published["runs"][0]["findings"][0]["types"] = {"iteration_log.Entry": None}
    (finding,) = read_published(json.dumps(published)).runs[0].findings
    assert list(finding.types) == ["iteration_log.Entry"]
