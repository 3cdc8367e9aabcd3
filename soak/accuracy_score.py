"""Grades the results of generated scenarios against their truth, and sums the grades up."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from generated_parts import Leak
from generated_scenarios import Generated

Json = dict[str, Any]

_PASSING_VERDICTS = ("clean", "bounded")
_COUNTED_KINDS = ("fd", "thread")
_ROUNDING_SHARE = 1e-3
_DRIFT_SHARE = 0.02  # a true rate that depends on timing is known no better
# With fewer of its iterations done by the first look, a scenario's look-alikes may be unfair.
_LEAST_PACE_SHARE = 0.8


@dataclass(frozen=True)
class Tally:
    """What a scenario counted as it ran."""

    iterations: int = 0
    look_iterations: int = 0  # zero if it ended before the first look
    strikes: int = 0
    early_strikes: int = 0  # before the first look


@dataclass(frozen=True)
class Truth:
    scenario: Generated
    tally: Tally

    @property
    def fell_behind(self) -> bool:
        return 0 < self.tally.look_iterations < _LEAST_PACE_SHARE * self.scenario.pace.look


@dataclass(frozen=True)
class Grade:
    truth: Truth
    verdict: str  # `failed` if the run did not complete
    faults: list[str]
    seconds: float
    summary: str

    def __str__(self) -> str:
        scenario, tally = self.truth.scenario, self.truth.tally
        strikes = f", {tally.early_strikes} strikes before it and {tally.strikes} in all"
        return (
            f"seed {scenario.seed}: {', '.join(self.faults).upper() or 'right'} | "
            f"{' + '.join(scenario.shapes)}, {scenario.allocator} | {scenario.parameters} | "
            f"{scenario.pace.iteration_seconds * 1000:.3g} ms a step, first look at "
            f"{tally.look_iterations} of {scenario.pace.look} planned"
            f"{strikes if scenario.leak else ''} | {self.seconds:.0f} s | {self.summary}"
        )


def _every_iterations(truth: Truth, leak: Leak, run: Json) -> float:
    """Return the true number of iterations between strikes."""
    if leak.every_iterations is None:
        return truth.tally.iterations / truth.tally.strikes if truth.tally.strikes else math.inf
    if not leak.is_by_clock:
        return leak.every_iterations
    every_seconds = leak.every_iterations * truth.scenario.pace.iteration_seconds
    return float(every_seconds * run["iterations"] / run["seconds"])


def _faults_of_pass(truth: Truth, leak: Leak, run: Json) -> list[str]:
    every = _every_iterations(truth, leak, run)
    # A bound that is not stated excuses nothing, and one in bytes excuses no descriptor.
    is_rarer = every > (run["rarest_visible_every_iterations"] or math.inf)
    is_slower = leak.kind not in _COUNTED_KINDS and (
        leak.amount / every < (run["smallest_visible_per_iteration"] or 0)
    )
    was_evident = truth.tally.early_strikes >= 2 or leak.is_in_inputs
    return ["passed" if was_evident else "passed unseen"] + ["broke its bound"] * (
        not (is_rarer or is_slower)
    )


def _faults_of_findings(truth: Truth, leak: Leak, run: Json) -> list[str]:
    top, lines = run["findings"][0], truth.scenario.leak_lines
    places = [top["place"], top["kept_at"]]
    faults = {
        "wrong kind": top["kind"] != leak.kind,
        "wrong line": lines and not any(each and each["line"] in lines for each in places),
        "extra finding": len(run["findings"]) > 1,
    }
    if leak.has_rate and not faults["wrong line"]:
        every = _every_iterations(truth, leak, run)
        low, high = top["interval"]
        is_timed = leak.is_by_clock or leak.every_iterations is None
        margin = _DRIFT_SHARE if is_timed else _ROUNDING_SHARE
        least = leak.amount / every * (1 - margin)
        most = (leak.amount + leak.overhead) / every * (1 + margin)
        faults["outside interval"] = high < least or most < low
    return [fault for fault, happened in faults.items() if happened]


def _faults(truth: Truth, run: Json) -> list[str]:
    leak, verdict = truth.scenario.leak, run["verdict"]
    if verdict in _PASSING_VERDICTS:
        return _faults_of_pass(truth, leak, run) if leak else []
    if verdict == "leak":
        return _faults_of_findings(truth, leak, run) if leak else ["false alarm"]
    return [] if leak and leak.may_be_inconclusive and verdict == "inconclusive" else [verdict]


def failed(truth: Truth, reason: str) -> Grade:
    return Grade(truth, "failed", ["did not complete"], 0.0, reason)


def grade(truth: Truth, result: Json) -> Grade:
    """Grade a result, as `--json` gives it. A generated scenario is one process."""
    if [run["status"] for run in result["runs"]] != ["completed"]:
        return failed(truth, str([(run["status"], run["failure"]) for run in result["runs"]]))
    (run,) = result["runs"]
    faults, summary = _faults(truth, run), run["summary"]
    if "outside interval" in faults and (leak := truth.scenario.leak):
        rate = leak.amount / _every_iterations(truth, leak, run)
        low, high = run["findings"][0]["interval"]
        summary += f" The true rate is {rate:.5g}, against {low:.5g} to {high:.5g}."
    gate = result["gate"]
    if gate and run["verdict"] != "fragmentation":
        faults += ["gate disagrees"] * (gate["passed"] != (run["verdict"] in _PASSING_VERDICTS))
    return Grade(truth, run["verdict"], faults, run["seconds"], summary)


def _times(grades: list[Grade]) -> str:
    seconds = sorted(each.seconds for each in grades if each.verdict != "failed")
    if not seconds:
        return "none"
    slow_seconds = seconds[math.ceil(0.9 * len(seconds)) - 1]
    return f"median {statistics.median(seconds):.1f} s, 90th percentile {slow_seconds:.1f} s"


def _count(grades: list[Grade]) -> Counter[str]:
    return Counter(fault for each in grades for fault in each.faults)


def _share(count: int, grades: list[Grade]) -> str:
    return f"{count} ({count / max(1, len(grades)):.1%})"


def score(grades: list[Grade]) -> str:
    leaking = [each for each in grades if each.truth.scenario.leak]
    harmless = [each for each in grades if not each.truth.scenario.leak]
    found = [each for each in leaking if each.verdict == "leak"]
    named = [each.truth.scenario.leak for each in found if "wrong line" not in each.faults]
    rated = sum(leak.has_rate for leak in named if leak)
    leaks, others, both = _count(leaking), _count(harmless), _count(grades)
    excused = sum(each.verdict == "inconclusive" and not each.faults for each in leaking)
    return f"""\
With a leak: {len(leaking)}; {_times(leaking)}
  Passed, though it struck twice before the first look or an input shows it: {leaks["passed"]}; \
target 0
  Passed, having struck less often: {leaks["passed unseen"]}
  Passed with a bound that the leak breaks: {_share(leaks["broke its bound"], leaking)}; \
target 5% at most
  Inconclusive: {leaks["inconclusive"]}, and {excused} where that is acceptable
  Found: {len(found)}; wrong kind {leaks["wrong kind"]}, wrong line {leaks["wrong line"]}, \
extra finding {leaks["extra finding"]}
  Rate outside its 95% interval: {leaks["outside interval"]} of the {rated} that can be checked
Without a leak: {len(harmless)}; {_times(harmless)}
  False alarms: {others["false alarm"]}; target 1 in 300 at most
  Inconclusive: {_share(others["inconclusive"], harmless)}; target 5% at most
Of all: called fragmentation {both["fragmentation"]}, gate at odds with the verdict \
{both["gate disagrees"]}, did not complete {both["did not complete"]}, \
fell behind their pace {sum(each.truth.fell_behind for each in grades)}"""
