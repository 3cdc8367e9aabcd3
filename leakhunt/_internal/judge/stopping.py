"""Decides when a soak with no given length has seen enough."""

from dataclasses import dataclass
from typing import ClassVar

from ..model.domains import CLASSES_OF
from ..model.result import Finding, Growth, RunResult
from .rules import is_blind, is_led_by_leak, needs_more_time
from .thresholds import Quiet, Sensitivity, Stopping

LEAKED_TWICE = "it stopped when two checks in a row found the same growth"
LOST = "it stopped early, since nothing points to the leaked memory"
PASS_EARNED = "it stopped when no live memory was growing any more"
_OUT_OF_SIGHT = "it stopped because a longer run would show no more"
WORTH_INSPECTING = "it was paused to see what holds its growth"


def _signs(finding: Finding) -> frozenset[int | str]:
    """Identify a leak by its sites, or by its kind if it has none."""
    return frozenset(finding.sites) if finding.sites else frozenset([finding.kind])


def _sites_of(growths: list[Growth]) -> list[int]:
    return [site for growth in growths for site in growth.sites]


@dataclass
class Stopper:
    """Judges a process at each look, and again once it has been stopped and inspected."""

    waits_for_rare_leaks: ClassVar[bool] = True
    has_seen_loss: bool = False  # a scan at the last look found no pointers to the leaks' blocks
    _next_look_seconds: float = 0.0
    _next_look_used_share: float = Stopping.HASTY_USED_SHARE
    _last_leaks: frozenset[int | str] = frozenset()
    _confirmed: frozenset[int | str] = frozenset()
    _last_fading: frozenset[int] = frozenset()
    _inspected: frozenset[int] = frozenset()
    _first_pass_iterations: int = 0

    def _has_least_length(self, seconds: float, iterations: int) -> bool:
        return seconds >= Stopping.LEAST_SECONDS and iterations >= Stopping.LEAST_ITERATIONS

    def is_due(self, seconds: float, iterations: int, used_share: float = 0.0) -> bool:
        """Say whether to judge now. `used_share` is of the room under the memory limit."""
        if used_share >= self._next_look_used_share:
            self._next_look_used_share = used_share * Stopping.LOOK_FACTOR
            return True
        return seconds >= self._next_look_seconds and self._has_least_length(seconds, iterations)

    def has_confirmed(self, finding: Finding) -> bool:
        """Say whether the finding showed at both of the last two looks."""
        return not self._confirmed.isdisjoint(_signs(finding))

    def _has_final_leak(self, run: RunResult, seconds: float) -> bool:
        """Say whether a leak has shown twice, and has its stack or has had time to get one.

        The exact counters can prove a rare leak on a busy line before any sample has caught it.
        """
        has_waited = seconds >= Quiet.YOUNG_FIRST_LOOKS * Stopping.LEAST_SECONDS
        return any(
            has_waited or each.sites or each.kind not in CLASSES_OF
            for each in filter(self.has_confirmed, run.findings)
        )

    def excuses(self, run: RunResult) -> bool:
        """Say whether the run's leaks are all allowed."""
        return False

    def take_look(self, run: RunResult, seconds: float) -> None:
        self._next_look_seconds, self.has_seen_loss = seconds * Stopping.LOOK_FACTOR, False
        leaks = frozenset(sign for finding in run.findings for sign in _signs(finding))
        self._confirmed, self._last_leaks = leaks & self._last_leaks, leaks
        if not (run.findings or needs_more_time(run) or self._first_pass_iterations):
            self._first_pass_iterations = run.iterations

    def _wants_a_better_bound(self, run: RunResult) -> bool:
        """Double a run whose pass leaves room for a block lost in every iteration.

        A small buffer that doubles then takes another step, and a noisy bound is halved.
        """
        is_weak = (run.smallest_visible_per_iteration or 0) > Sensitivity.SMALLEST_BLOCK_BYTES
        return is_weak and run.iterations < 2 * (self._first_pass_iterations or run.iterations)

    def may_be_plain_loss(self, run: RunResult, seconds: float) -> bool:
        """Say whether finding no pointers to the leaks' blocks would settle the run.

        The second look is there to let a cache fill, and a cache points to its entries.
        """
        are_native = all(each.kind == "native" and each.sites for each in run.findings)
        is_long_enough = self._has_least_length(seconds, 2 * run.iterations)
        return bool(run.findings) and are_native and not run.undecided and is_long_enough

    def _is_plain_loss(self, run: RunResult, seconds: float) -> bool:
        are_lost = all(each.retention == "lost" for each in run.findings)
        return self.has_seen_loss and are_lost and self.may_be_plain_loss(run, seconds)

    def answer(self, run: RunResult, seconds: float) -> str | None:
        """Say why the verdict can stand, or return None if more time could change it."""
        if run.findings:
            is_sure = self._has_final_leak(run, seconds) and is_led_by_leak(run)
            return LEAKED_TWICE if is_sure else LOST if self._is_plain_loss(run, seconds) else None
        # The verdict lags the loop by a window, hence the allowance.
        is_long_enough = self._has_least_length(seconds, 2 * run.iterations)
        if not is_long_enough or needs_more_time(run) or self._wants_a_better_bound(run):
            return None
        return _OUT_OF_SIGHT if is_blind(run) else PASS_EARNED

    def reason_to_inspect(self, run: RunResult) -> str | None:
        """Ask once about growth that is slowing at two looks, since its holder may have a bound."""
        fading = [each for each in run.undecided if each.opinions[0].conclusion == "slowing"]
        before, self._last_fading = self._last_fading, frozenset(_sites_of(fading))
        unasked = [
            each
            for each in fading
            if self._inspected.isdisjoint(each.sites) and not before.isdisjoint(each.sites)
        ]
        self._inspected |= self._last_fading if unasked else frozenset()
        return WORTH_INSPECTING if unasked else None


@dataclass
class SweepStopper(Stopper):
    """Clears a test early if it can. An alarm needs as much evidence as in any soak."""

    waits_for_rare_leaks: ClassVar[bool] = False
    _next_glance_seconds: float = Stopping.FIRST_GLANCE_SECONDS
    _is_look: bool = False

    def is_due(self, seconds: float, iterations: int, used_share: float = 0.0) -> bool:
        is_slow = seconds >= Stopping.SLOW_GLANCE_SECONDS
        least = Stopping.SLOW_GLANCE_ITERATIONS if is_slow else Stopping.FIRST_GLANCE_ITERATIONS
        self._is_look = super().is_due(seconds, iterations, used_share)
        return self._is_look or (seconds >= self._next_glance_seconds and iterations >= least)

    def take_look(self, run: RunResult, seconds: float) -> None:
        self._next_glance_seconds = seconds + min(seconds, Stopping.LEAST_SECONDS)
        if self._is_look:
            super().take_look(run, seconds)

    def answer(self, run: RunResult, seconds: float) -> str | None:
        is_clear = not run.findings and not needs_more_time(run)
        return PASS_EARNED if is_clear else super().answer(run, seconds)

    def reason_to_inspect(self, run: RunResult) -> str | None:
        return super().reason_to_inspect(run) if self._is_look else None
