"""The search for the release where good turns to bad, or bad to good, and its answer.

`versions` always runs from the older end to the newer. Both ends have been tried, and differ.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

from leakhunt._internal.judge.advice import where
from leakhunt._internal.model.bisection import NEVER_CHOSEN, Bisection, Boundary, Move, Trial
from leakhunt._internal.model.units import format_size

# Two soaks of one release can differ in their peaks by about this much.
_PEAK_NOISE_SHARE = 0.03


def _closest_sides(versions: Sequence[str], trials: Mapping[str, Trial]) -> tuple[int, int]:
    outcomes = [trials[each].outcome if each in trials else None for each in versions]
    newer = outcomes.index(outcomes[-1])
    return max(at for at in range(newer) if outcomes[at] == outcomes[0]), newer


def next_release(
    versions: Sequence[str], trials: Mapping[str, Trial], costly: Collection[str] = ()
) -> str | None:
    """A `costly` release is tried only once nothing else can narrow the range."""
    older, newer = _closest_sides(versions, trials)
    between = [
        each
        for each in versions[older + 1 : newer]
        if each not in trials or trials[each].outcome not in NEVER_CHOSEN
    ]
    if any(each not in trials and each not in costly for each in between):
        between = [each for each in between if each not in costly]
    # Broken releases come in runs, so the next try keeps away from those that were skipped.
    stretches = [
        list(stretch)
        for is_tried, stretch in itertools.groupby(between, key=trials.__contains__)
        if not is_tried
    ]
    longest = max(stretches, key=len, default=None)
    return longest[len(longest) // 2] if longest else None


def find_boundary(package: str, versions: Sequence[str], trials: Mapping[str, Trial]) -> Boundary:
    low, high = _closest_sides(versions, trials)
    older, newer = trials[versions[low]], trials[versions[high]]
    good, bad = (older, newer) if older.outcome == "good" else (newer, older)
    return Boundary(
        good=good.version,
        bad=bad.version,
        release=newer.version,
        untried=list(versions[low + 1 : high]),
        moved=[
            Move(package=name, good=good.packages.get(name), bad=bad.packages.get(name))
            for name in sorted(good.packages.keys() | bad.packages.keys())
            if good.packages.get(name) != bad.packages.get(name)
        ],
        pin=f"{package}{'==' if good is older else '>='}{good.version}",
    )


def _summary(result: Bisection, boundary: Boundary, open_versions: list[str]) -> str:
    is_fix = result.seeks == "fix"
    if result.max_peak is None:
        deed = "fixed the leak" if is_fix else "brought the leak"
    else:
        budget = format_size(result.max_peak)
        deed = f"brought the peak within {budget}" if is_fix else f"took the peak over {budget}"
    if open_versions:
        span = f"from {boundary.untried[0]} to {boundary.release}"
        return f"A release of {result.package} {span} {deed}."
    return f"{result.package} {boundary.release} {deed}."


def _cautions(result: Bisection, boundary: Boundary) -> list[str]:
    good, bad = result.trial(boundary.good), result.trial(boundary.bad)
    cautions = []
    if budget := result.max_peak:
        cautions += [
            f"The peak of {each.version} is so near the budget that another soak could fall on "
            "its other side. Choose a budget halfway between a good peak and a bad one."
            for each in (good, bad)
            if abs((each.peak_rss or 0) - budget) < _PEAK_NOISE_SHARE * budget
        ]
    elif bad.finding and any(each.place == bad.finding.place for each in good.other_findings):
        cautions.append(
            f"{good.version} leaks{where(bad.finding)} too, but in another way. If the library was "
            "rewritten there, the two may have one cause: compare their reports."
        )
    return cautions


def conclude(result: Bisection, versions: Sequence[str]) -> None:
    """Fills in the answer, as far as the trials give it."""
    trials = {each.version: each for each in result.trials}
    result.boundary = boundary = find_boundary(result.package, versions, trials)
    open_versions = [
        each
        for each in boundary.untried
        if each not in trials or trials[each].outcome not in NEVER_CHOSEN
    ]
    result.status = "range" if open_versions else "found"
    result.summary = _summary(result, boundary, open_versions)
    result.notes += _cautions(result, boundary)
