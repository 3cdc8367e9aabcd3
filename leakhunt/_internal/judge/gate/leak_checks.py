"""Checks one run's leaks against the budgets, after a suppression or a baseline excuses some."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ...model.axis import TICKS_PER_HOUR, Axis, axis_of
from ...model.domains import Unit, kinds_in
from ...model.recording import derive
from ...model.result import Check, Finding, Growth, RunResult
from ...model.units import format_duration, format_in, format_size
from ...privacy.commands import is_former_name
from ..advice import culprit, where
from ..identity import is_same_leak, pair_findings
from ..plateaus import length_to_settle, round_up
from ..proof import bound_text, rarity_text
from ..thresholds import Findings, Sameness
from ..tree.commands import with_children_joined
from .budgets import Budgets, Rule

# One function's leak on one line is one, by however many paths it is reached.
_ONE_FUNCTION = partial(is_same_leak, same_code=True)
_SITES_NAMED = 3


@dataclass
class Sorted:
    """A run's leaks by how they count. A pair is a leak as the baseline has it, and as it is."""

    counted: list[tuple[Finding | None, Finding]]  # new, or worse than in the baseline
    undecided: list[Finding]
    suppressed: list[tuple[Rule, Finding]]
    known: list[tuple[Finding, Finding]] = field(default_factory=list)
    fixed: list[Finding] = field(default_factory=list)


def iterations_per_hour(run: RunResult) -> float:
    return run.iterations / max(run.seconds, 1e-9) * 3600


def _as_possible_leak(growth: Growth, run: RunResult) -> Finding:
    """Treat undecided growth as a leak of anything up to its present rate."""
    per_hour = growth.per_iteration * iterations_per_hour(run)
    return derive(
        Finding,
        growth,
        interval=(0.0, growth.per_iteration),
        per_hour=per_hour,
        hourly_interval=(0.0, per_hour),
        counted_by=run.counted_by,
        opinions=[],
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
    return is_held and one.holder[: Findings.HOLDER_LINKS] == other.holder[: Findings.HOLDER_LINKS]


def _unsuppressed(findings: Iterable[Finding], rules: Sequence[Rule]) -> Iterator[Finding]:
    """Drop the suppressed parts of each finding, and rejoin those that share a holder."""
    for finding in findings:
        parts = [each for each in finding.parts or [finding] if not _rule_for(each, rules)]
        yield from _summed(parts, _share_a_holder)


def _rule_for(leak: Finding, rules: Sequence[Rule]) -> Rule | None:
    return next((rule for rule in rules if rule.matches(leak.stack)), None)


def _known_leaks(budgets: Budgets, judged: RunResult) -> list[Finding]:
    """Return the baseline's leaks, from another allocator if it lacks this one."""
    runs = [
        run for run in with_children_joined(budgets.baseline) if axis_of(run) == axis_of(judged)
    ]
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
    pairing = pair_findings(known, _summed(leak for _, leak in leaks.counted))
    leaks.counted = [(None, leak) for leak in pairing.added]
    for before, now in pairing.pairs:
        is_worse = now.interval[0] > Sameness.WORSE_FACTOR * before.interval[1]
        (leaks.counted if is_worse else leaks.known).append((before, now))
    # A run may be too short to be sure of a leak that the baseline was sure of.
    unsure = pair_findings(pairing.gone, leaks.undecided)
    leaks.fixed, leaks.undecided = unsure.gone, unsure.added
    for before, now in unsure.pairs:
        if now.per_iteration > Sameness.WORSE_FACTOR * before.interval[1]:
            leaks.undecided.append(now)
        else:
            leaks.known.append((before, now))


def sort_leaks(run: RunResult, budgets: Budgets) -> Sorted:
    rules = budgets.suppressions
    parts = [part for finding in run.findings for part in finding.parts or [finding]]
    possible = [_as_possible_leak(growth, run) for growth in run.undecided]
    # The descriptors of shared memory are a part of its finding, but have their own check.
    is_split = rules or budgets.baseline or any(each.kind == "shm" for each in run.findings)
    found = _unsuppressed(run.findings, rules) if is_split else run.findings
    leaks = Sorted(
        counted=[(None, leak) for leak in found],
        undecided=list(_unsuppressed(possible, rules)),
        suppressed=[(rule, each) for each in parts + possible if (rule := _rule_for(each, rules))],
    )
    if budgets.baseline:
        _hold_against(_known_leaks(budgets, run), leaks)
    return leaks


@dataclass(frozen=True)
class _Allowance:
    """How fast the leaks in one unit may grow, all together."""

    name: str
    unit: Unit
    amount: float = 0.0
    is_hourly: bool = False

    def text(self, rate: float) -> str:
        per_iteration = rate / TICKS_PER_HOUR if self.is_hourly else rate
        return Axis(self.is_hourly).rate(kinds_in(self.unit)[0], per_iteration)

    def rates(self, leak: Finding, before: Finding | None = None) -> tuple[float, float, float]:
        """Return the low end, the estimate and the high end. A known leak counts only its rise."""
        scale = leak.per_hour / leak.per_iteration if self.is_hourly and leak.per_hour else 1.0
        (low, high), rate = leak.interval, leak.per_iteration
        if before:
            low, high = low - before.interval[1], high - before.interval[0]
            rate -= before.per_iteration
        return low * scale, rate * scale, high * scale


def _allowances(budgets: Budgets, is_clock: bool) -> Iterator[_Allowance]:
    if budgets.leak_bytes_per_hour is not None:
        yield _Allowance("leak-per-hour", "bytes", budgets.leak_bytes_per_hour, is_hourly=True)
    if budgets.leak_bytes_per_iteration is not None and not is_clock:
        yield _Allowance("leak", "bytes", budgets.leak_bytes_per_iteration)
    elif budgets.leak_bytes_per_hour is None:
        yield _Allowance("leak", "bytes", is_hourly=is_clock)
    yield _Allowance("fd", "descriptors", is_hourly=is_clock)
    yield _Allowance("thread", "threads", is_hourly=is_clock)


def _site(leak: Finding) -> str:
    function = leak.place and culprit(leak.stack)
    return where(leak) + (f" ({function})" if function else "")


def _leak_text(leak: Finding) -> str:
    return f"{axis_of(leak).rate(leak.kind, leak.per_iteration)}{_site(leak)}"


def _was(before: Finding) -> str:
    return f"{axis_of(before).rate(before.kind, before.per_iteration)} in the baseline"


def _measured_text(
    counted: list[tuple[Finding | None, Finding]], allowance: _Allowance, has_baseline: bool
) -> str:
    def site(before: Finding | None, leak: Finding) -> str:
        if before:
            now = axis_of(leak).rate(leak.kind, leak.per_iteration)
            return f"{_site(leak)}, which leaks {now} against {_was(before)}"
        return _site(leak) + ", which is new" * has_baseline

    rates = [allowance.rates(leak, before)[1] for before, leak in counted]
    total = allowance.text(sum(rates)) + " more" * any(before for before, _ in counted)
    if len(counted) == 1:
        return f"Leaks {total}{site(*counted[0])}"
    sites = [
        (format_size(rate) if allowance.unit == "bytes" else allowance.text(rate)) + site(*each)
        for rate, each in zip(rates, counted[:_SITES_NAMED], strict=False)
    ]
    more = [f"and {len(counted) - len(sites)} more"] * (len(counted) > len(sites))
    return f"Leaks {total}: {'; '.join(sites + more)}"


def _too_short(run: RunResult, allowance: _Allowance) -> str | None:
    """Say why a leak of the budget's size might not have shown, or return None."""
    if run.smallest_visible_per_iteration is None:
        return f"{run.summary} {run.advice}"
    per_hour = run.smallest_visible_per_hour or 0.0
    bound = per_hour if allowance.is_hourly else run.smallest_visible_per_iteration
    if not allowance.amount or bound <= allowance.amount:
        return None
    factor = bound / allowance.amount
    length = f"{round_up(factor * run.iterations):,} iterations"
    if allowance.is_hourly:
        length = format_duration(round_up(factor * run.seconds))
    return (
        f"This run is too short to see a leak of {allowance.text(allowance.amount)}: it shows "
        f"only that any is under {allowance.text(bound)}. Soak for {length}."
    )


def _check_rate(run: RunResult, leaks: Sorted, allowance: _Allowance, budgets: Budgets) -> Check:
    kinds = kinds_in(allowance.unit)
    counted = [(before, leak) for before, leak in leaks.counted if leak.kind in kinds]
    counted.sort(key=lambda each: -allowance.rates(each[1], each[0])[1])
    rates = [allowance.rates(leak, before) for before, leak in counted]
    low, measured, high = (sum(each[at] for each in rates) for at in range(3))
    undecided = [each for each in leaks.undecided if each.kind in kinds]
    open_rate = sum(allowance.rates(each)[2] for each in undecided)
    allowed = allowance.amount
    check = Check(
        allocator=run.allocator,
        name=allowance.name,
        outcome="inconclusive",
        message="",
        allowed=allowed,
        measured=measured,
        findings=[leak for _, leak in counted],
    )
    if counted:
        limit = format_in(allowance.unit, allowed) if allowed else "none"
        text = _measured_text(counted, allowance, bool(budgets.baseline))
        check.message = f"{text}; {limit} allowed."
    if counted and (low > allowed or not allowed):
        check.outcome = "failed"
    elif high > allowed:
        check.message += " The budget lies within the margin of error: soak for longer."
    elif undecided and (not allowed or high + open_rate > allowed):
        check.message += (
            f" Something{_site(undecided[0])} is still growing, or has only just stopped. "
            f"Soak for {axis_of(run).length(length_to_settle(run))} to settle it."
        )
    elif reason := _too_short(run, allowance):
        check.message += f" {reason}"
    else:
        check.outcome = "passed"
        is_excused = leaks.suppressed or leaks.known
        if undecided and not counted:
            check.message = f"What still grows is within {allowance.text(allowed)}."
        elif not counted and run.verdict in ("leak", "inconclusive"):
            check.message = "No other memory leaks." if is_excused else "No memory leaks."
        if check.message and allowance.unit == "bytes":
            check.message += f" All else grows by {bound_text(run)}. {rarity_text(run)}"
    check.message = check.message.strip() or run.summary
    return check


def check_leaks(run: RunResult, budgets: Budgets) -> Iterator[Check]:
    leaks = sort_leaks(run, budgets)
    growing = {leak.kind for _, leak in leaks.counted} | {leak.kind for leak in leaks.undecided}
    for allowance in _allowances(budgets, axis_of(run).is_clock):
        if allowance.unit == "bytes" or growing.intersection(kinds_in(allowance.unit)):
            yield _check_rate(run, leaks, allowance, budgets)
    remark = partial(Check, allocator=run.allocator, outcome="warning")
    for rule, leak in leaks.suppressed:
        message = f"Suppressed by {rule}: {_leak_text(leak)}."
        yield remark(name="suppressed", message=message, findings=[leak], rule=str(rule))
    for before, leak in leaks.known:
        message = f"Known: {_leak_text(leak)}, against {_was(before)}."
        yield remark(name="known", message=message, findings=[leak])
    was_judged = run.status == "completed" and run.smallest_visible_per_iteration is not None
    for leak in leaks.fixed if was_judged else ():
        message = (
            f"This leak is gone: {_leak_text(leak)}. Save a new baseline, so that the gate fails "
            "if it comes back."
        )
        yield remark(name="fixed", outcome="passed", message=message)
