"""Sorts a run's leaks into those that count, and those that a rule or a baseline excuses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from leakhunt._internal.judge.findings import HOLDER_LINKS
from leakhunt._internal.judge.gate.budgets import Budgets, Rule
from leakhunt._internal.judge.identity import is_same_leak, pair_findings
from leakhunt._internal.model.axis import axis_of
from leakhunt._internal.model.result import Finding, Growth, RunResult
from leakhunt._internal.privacy.commands import is_former_name

# A steady leak's interval has no width, yet its rate moves a little with the inputs that a run
# happened to reach.
_WORSE_FACTOR = 1.05
# One function's leak on one line is one, by however many paths it is reached.
_ONE_FUNCTION = partial(is_same_leak, same_code=True)


@dataclass
class Sorted:
    new: list[Finding] = field(default_factory=list)
    worse: list[tuple[Finding, Finding]] = field(default_factory=list)  # before and now
    known: list[tuple[Finding, Finding]] = field(default_factory=list)
    fixed: list[Finding] = field(default_factory=list)
    suppressed: list[tuple[Rule, Finding]] = field(default_factory=list)
    undecided: list[Finding] = field(default_factory=list)


def iterations_per_hour(run: RunResult) -> float:
    return run.iterations / max(run.seconds, 1e-9) * 3600


def _as_possible_leak(growth: Growth, run: RunResult) -> Finding:
    """At its present rate, which is its highest."""
    return Finding(
        kind=growth.kind,
        per_iteration=growth.per_iteration,
        interval=(0.0, growth.per_iteration),
        per_hour=growth.per_iteration * iterations_per_hour(run),
        hourly_interval=(0.0, growth.per_iteration * iterations_per_hour(run)),
        counted_by=run.counted_by,
        stage=growth.stage,
        stack=growth.stack,
        place=growth.place,
        sites=growth.sites,
    )


def _added(*intervals: tuple[float, float] | None) -> tuple[float, float]:
    known = list(filter(None, intervals))
    return sum(low for low, _ in known), sum(high for _, high in known)


def _summed(
    parts: Iterable[Finding], is_one: Callable[[Finding, Finding], bool] = _ONE_FUNCTION
) -> list[Finding]:
    leaks: list[Finding] = []
    for part in parts:
        for at, leak in enumerate(leaks):
            if is_one(leak, part):
                leaks[at] = replace(
                    leak,
                    per_iteration=leak.per_iteration + part.per_iteration,
                    interval=_added(leak.interval, part.interval),
                    per_hour=leak.per_hour + part.per_hour,
                    hourly_interval=_added(leak.hourly_interval, part.hourly_interval),
                    types=part.types | leak.types,
                    sites=leak.sites + part.sites,
                )
                break
        else:
            leaks.append(part)
    return leaks


def _share_a_holder(one: Finding, other: Finding) -> bool:
    is_held = one.kind == other.kind == "python" and bool(one.holder)
    return is_held and one.holder[:HOLDER_LINKS] == other.holder[:HOLDER_LINKS]


def _unsuppressed(findings: Iterable[Finding], rules: Sequence[Rule]) -> Iterator[Finding]:
    """Rules go by each function that fills a container. To a baseline the rest is one leak."""
    for finding in findings:
        parts = [each for each in finding.parts or [finding] if not _rule_for(each, rules)]
        yield from _summed(parts, _share_a_holder)


def _rule_for(leak: Finding, rules: Sequence[Rule]) -> Rule | None:
    return next((rule for rule in rules if rule.matches(leak.stack)), None)


def _known_leaks(budgets: Budgets, judged: RunResult) -> list[Finding]:
    """Rates are in bytes asked for, so another allocator's will do where this one has none."""
    runs = [run for run in budgets.baseline if axis_of(run) == axis_of(judged)]
    runs = [run for run in runs if run.name == judged.name] or [
        run for run in runs if is_former_name(run.name, run.command, judged.name)
    ]
    runs = [run for run in runs if run.allocator == judged.allocator] or runs
    known: list[Finding] = []
    for run in runs:
        parts = _unsuppressed(run.findings, budgets.suppressions)
        pairing = pair_findings(known, _summed(parts), same_code=True)
        highest = [max(pair, key=lambda each: each.interval[1]) for pair in pairing.pairs]
        known = [*highest, *pairing.gone, *pairing.added]
    return known


def _hold_against(known: list[Finding], leaks: Sorted) -> None:
    pairing = pair_findings(known, _summed(leaks.new))
    leaks.new = pairing.added
    for before, now in pairing.pairs:
        is_worse = now.interval[0] > _WORSE_FACTOR * before.interval[1]
        (leaks.worse if is_worse else leaks.known).append((before, now))
    # A run may be too short to be sure of a leak that the baseline was sure of.
    unsure = pair_findings(pairing.gone, leaks.undecided)
    leaks.fixed, leaks.undecided = unsure.gone, unsure.added
    for before, now in unsure.pairs:
        if now.per_iteration > _WORSE_FACTOR * before.interval[1]:
            leaks.undecided.append(now)
        else:
            leaks.known.append((before, now))


def sort_leaks(run: RunResult, budgets: Budgets) -> Sorted:
    rules = budgets.suppressions
    parts = [part for finding in run.findings for part in finding.parts or [finding]]
    possible = [_as_possible_leak(growth, run) for growth in run.undecided]
    leaks = Sorted(
        new=list(_unsuppressed(run.findings, rules) if rules or budgets.baseline else run.findings),
        undecided=list(_unsuppressed(possible, rules)),
        suppressed=[(rule, each) for each in parts + possible if (rule := _rule_for(each, rules))],
    )
    if budgets.baseline:
        _hold_against(_known_leaks(budgets, run), leaks)
    return leaks
