"""One view of a profile as weighted stacks, alone or beside another run's."""

from dataclasses import dataclass

from leakhunt._internal.model.recording import Frame
from leakhunt._internal.model.units import format_amount, format_duration
from leakhunt._internal.report.names import FrameKey, matching_key
from leakhunt._internal.report.profile import VIEW_TITLES, Profile, Unit, View


@dataclass(slots=True)
class Sample:
    stack: tuple[Frame, ...]
    amount: int = 0
    base_amount: int = 0


@dataclass(frozen=True)
class Samples:
    title: str
    unit: Unit
    is_difference: bool
    samples: list[Sample]


def format_in(unit: Unit, amount: float) -> str:
    return format_amount(
        "fd" if unit == "descriptors" else "thread" if unit == "threads" else "native", amount
    )


def samples_of(profile: Profile, view: View, unit: Unit) -> Samples:
    by_stack: dict[tuple[Frame, ...], Sample] = {}
    for row, amount in profile.weighed(view, unit):
        stack = tuple(row.stack)
        by_stack.setdefault(stack, Sample(stack)).amount += amount
    title = f"{VIEW_TITLES[view]} {profile.process.phrase}"
    return Samples(title, unit, False, list(by_stack.values()))


def difference_of(profile: Profile, base: Profile, view: View, unit: Unit) -> Samples:
    """Two runs differ in length, so leaks are compared by their rates, over this run's length."""
    result = profile.process.result
    # An iteration of one side means nothing to a side that was counted by the clock.
    by_time = profile.process.axis.is_clock or base.process.axis.is_clock
    length = format_duration(result.seconds) if by_time else f"{result.iterations:,} iterations"
    by_rate = view == "growth" and any(each.process.result.findings for each in (profile, base))
    first_of_key: dict[FrameKey, Frame] = {}
    by_stack: dict[tuple[Frame, ...], Sample] = {}
    for side in (profile, base):
        recording = side.process.recording
        hourly = side.process.iterations_per_hour
        iterations = hourly * result.seconds / 3600 if by_time else result.iterations
        for row, amount in side.weighed(view, unit):
            stack = tuple(
                first_of_key.setdefault(matching_key(recording, frame), frame)
                for frame in row.stack
            )
            sample = by_stack.setdefault(stack, Sample(stack))
            compared = round(row.per_iteration * iterations) if by_rate else amount
            if side is profile:
                sample.amount += compared
            else:
                sample.base_amount += compared
    measure = f"Growth in {length}" if by_rate else VIEW_TITLES[view]
    title = f"{measure} {profile.process.phrase}, against {base.process.label}"
    samples = [each for each in by_stack.values() if each.amount or each.base_amount]
    return Samples(title, unit, True, samples)
