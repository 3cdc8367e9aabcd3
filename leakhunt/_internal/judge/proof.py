"""Says in words what a pass proved."""

from ..model.axis import axis_of
from ..model.result import RunResult
from ..model.units import format_size

_HOURS_A_DAY = 24


def _noun(run: RunResult) -> str:
    return "request" if "requests" in run.counted_by else "iteration"


def length_text(run: RunResult) -> str:
    axis = axis_of(run)
    return axis.length(run.iterations) if axis.is_clock else f"{run.iterations:,} {_noun(run)}s"


def bound_text(run: RunResult) -> str:
    """Return a phrase such as `at most 3 B a request, or 25 MiB a day at this pace`."""
    daily = f"{format_size((run.smallest_visible_per_hour or 0) * _HOURS_A_DAY)} a day"
    if axis_of(run).is_clock:
        return f"at most {daily}"
    each = "a request" if _noun(run) == "request" else "an iteration"
    amount = format_size(run.smallest_visible_per_iteration or 0)
    return f"at most {amount} {each}, or {daily} at this pace"


def rarity_text(run: RunResult) -> str:
    axis, every = axis_of(run), max(1, int(run.rarest_visible_every_iterations or 0))
    often = f"once in {axis.length(every)}" if axis.is_clock else f"1 {_noun(run)} in {every:,}"
    return f"A leak rarer than {often} could have been missed."
