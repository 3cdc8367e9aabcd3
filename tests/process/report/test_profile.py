"""What the flamegraphs and the evidence are drawn from agrees with the verdict."""

import copy

import pytest

from leakhunt._internal.report.evidence import evidence_for
from leakhunt._internal.report.processes import processes_of
from leakhunt._internal.report.profile import profile_of


def first_process(outcome):
    return processes_of(outcome.run, outcome.result)[0]


def by_stage(profile, view):
    totals = {}
    for row, amount in profile.weighed(view):
        totals[row.stage] = totals.get(row.stage, 0) + amount
    return totals


def test_growth_is_the_leaks_though_a_cache_holds_far_more(leaking):
    profile = profile_of(first_process(leaking))
    assert by_stage(profile, "end")["preprocess"] > 3 * by_stage(profile, "end")["infer"]
    assert by_stage(profile, "growth") == {
        "infer": pytest.approx(640 * 6000, rel=0.15),
        "postprocess": pytest.approx(240 * 3000, rel=0.25),
    }


def test_each_findings_stacks_add_up_to_its_rate(leaking):
    process = first_process(leaking)
    rows = profile_of(process).rows
    rates = [sum(row.per_iteration for row in rows if row.finding == each) for each in (1, 2)]
    assert rates == pytest.approx([each.per_iteration for each in process.result.findings])


def test_with_no_leak_growth_is_what_levelled_off(mended):
    growth = by_stage(profile_of(first_process(mended)), "growth")
    assert growth["preprocess"] == pytest.approx(20_000 * 1000, rel=0.25)
    assert "infer" not in growth


def test_a_leak_with_no_stack_is_still_drawn(leaking):
    process = copy.deepcopy(first_process(leaking))
    finding = process.result.findings[0]
    finding.sites, finding.stack = [], []
    (row,) = (row for row in profile_of(process).rows if row.finding == 1)
    assert (row.stack[0].function, row.per_iteration) == ("(no stack)", finding.per_iteration)
    assert "No sample caught" in evidence_for(process.recording, finding).reading


def test_descriptors_are_not_added_to_bytes(descriptors):
    profile = profile_of(first_process(descriptors))
    assert profile.unit == "descriptors"
    assert by_stage(profile, "growth") == {"step": pytest.approx(300, rel=0.1)}


def test_a_leak_has_survivors_of_every_age_and_a_filled_cache_only_old_ones(leaking):
    process = first_process(leaking)
    leak = evidence_for(process.recording, process.result.findings[0])
    cache = evidence_for(process.recording, process.result.levelled[0])
    assert all(leak.survivors)
    assert "as in a leak" in leak.reading
    assert leak.fit.at_iteration_zero + 6000 * leak.fit.per_iteration == pytest.approx(
        leak.live[-1], rel=0.1
    )
    assert any(cache.survivors[:4])
    assert not any(cache.survivors[4:])
    assert cache.fit is None


def test_latencies_leave_out_the_iterations_that_served_the_inspection(soaked):
    # Tuples come from a free list, so their true origin is traced in more iterations.
    source = """
        import time

        KEPT = []

        def step(state, i):
            KEPT.append((i, float(i)))
            if i >= 3000:
                open(__file__ + ".went-on", "w").close()
                time.sleep(0.01)
    """
    outcome = soaked("inspected", source, iterations=3000)
    assert list(outcome.folder.parent.glob("*.went-on"))
    recording = outcome.run.recordings[0]
    tallies = (*recording.latency_thin.values(), *recording.latency_dense.values())
    assert sum(sum(each.count) for each in tallies) == 3000
