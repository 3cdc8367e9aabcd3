"""When a gate with no given length has seen enough."""

from leakhunt.analysis._stopping import Stopper
from leakhunt.analysis.gate._budgets import Budgets
from leakhunt.analysis.gate._leak_checks import check_leaks
from leakhunt.record._result import RunResult


class GateStopper(Stopper):
    """Never stops sooner than a soak would, and goes on while the leak checks have no answer."""

    def __init__(self, budgets: Budgets) -> None:
        super().__init__()
        self._budgets = budgets
        self._had_failed = False

    def reason_to_stop(self, run: RunResult, seconds: float) -> str | None:
        reason = super().reason_to_stop(run, seconds)
        outcomes = {check.outcome for check in check_leaks(run, self._budgets)}
        had_failed, self._had_failed = self._had_failed, "failed" in outcomes
        if self._had_failed:
            # The leak that showed twice may be an excused one. A failure needs its own two looks.
            return reason if had_failed else None
        return None if "inconclusive" in outcomes else reason
