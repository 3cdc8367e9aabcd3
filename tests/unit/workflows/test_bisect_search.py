"""The search, on scripted outcomes."""

import math

from hypothesis import given
from hypothesis import strategies as st

from leakhunt._internal.judge.bisection import conclude, next_release
from leakhunt._internal.model.bisection import NEVER_CHOSEN, Bisection, Trial

SKIPS = ("yanked", "pre-release", "uninstallable", "failed", "inconclusive")


def search(outcomes, costly=(), **fields):
    """Release `n` has `outcomes[n]`. Gives the result, and the releases in the order tried."""
    versions = [str(number) for number in range(len(outcomes))]
    script = {it: Trial(version=it, outcome=outcomes[int(it)]) for it in versions}
    trials = {it: script[it] for it in versions if script[it].outcome in NEVER_CHOSEN}
    trials |= {it: script[it] for it in (versions[0], versions[-1])}
    tried = []
    while version := next_release(versions, trials, costly):
        assert version not in trials
        tried.append(version)
        trials[version] = script[version]
    is_fix = outcomes[0] == "bad"
    result = Bisection(
        format=1,
        status="unconfirmed",
        exit_status=0,
        scenario="scenario.py",
        package="lib",
        good=versions[-is_fix],
        bad=versions[is_fix - 1],
        seeks="fix" if is_fix else "regression",
        trials=list(trials.values()),
        **fields,
    )
    conclude(result, versions)
    return result, tried


@st.composite
def histories(draw):
    first, second = draw(st.permutations(["good", "bad"]))
    older = draw(st.lists(st.sampled_from([first, *SKIPS]), max_size=25))
    newer = draw(st.lists(st.sampled_from([second, *SKIPS]), max_size=25))
    return [first, *older, *newer, second]


@given(histories(), st.sets(st.integers(0, 50).map(str)))
def test_the_answer_is_what_trying_every_release_would_give(outcomes, costly):
    result, _ = search(outcomes, costly)
    newer = outcomes.index(outcomes[-1])
    older = max(at for at, each in enumerate(outcomes) if each == outcomes[0])
    boundary = result.boundary
    assert boundary.release == str(newer)
    assert {boundary.good, boundary.bad} == {str(older), str(newer)}
    assert outcomes[int(boundary.good)] == "good"
    assert boundary.untried == [str(at) for at in range(older + 1, newer)]
    is_open = set(outcomes[older + 1 : newer]) - set(NEVER_CHOSEN)
    assert result.status == ("range" if is_open else "found")
    assert boundary.pin == (f"lib=={older}" if outcomes[0] == "good" else f"lib>={newer}")


@given(st.integers(1, 200), st.integers(1, 200))
def test_the_tries_are_logarithmic(good, bad):
    _, tried = search(["good"] * good + ["bad"] * bad)
    assert len(tried) <= math.ceil(math.log2(good + bad - 1))


@given(st.lists(st.sampled_from(["good", "bad"]), max_size=30))
def test_a_leak_that_comes_and_goes_still_ends_on_a_true_boundary(between):
    outcomes = ["good", *between, "bad"]
    release = int(search(outcomes)[0].boundary.release)
    assert outcomes[release - 1 : release + 1] == ["good", "bad"]


def test_a_run_of_broken_releases_is_not_walked_through():
    result, tried = search(["good"] * 5 + ["bad"] * 15 + ["failed"] * 40 + ["bad"] * 20)
    assert result.summary == "lib 5 brought the leak."
    assert len(tried) <= 10


def test_a_source_build_is_made_only_at_the_boundary():
    outcomes, costly = ["good"] * 4 + ["bad"] * 12, {"3", "7", "8", "9"}
    result, tried = search(outcomes, costly)
    assert result.boundary.good == "3"
    assert costly.intersection(tried) == {"3"}


def test_a_range_is_not_given_as_one_release():
    result, _ = search(["bad", "failed", "inconclusive", "good"])
    assert result.summary == "A release of lib from 1 to 3 fixed the leak."
