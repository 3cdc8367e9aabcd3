"""Narrows a leak down to the routes and inputs that set it off, and confirms each of them.

The births of surviving blocks say where to look. They never decide: an input is named only once it
has leaked alone, again and again, and the answer is complete only once the rest have not.
"""

import itertools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...model.trigger import Basis
from ..thresholds import Trials
from .trials import Bench, Evidence, SearchEndedError, Tester, Trial


@dataclass
class Guilt:
    """What is known of one route that has leaked alone."""

    evidence: Evidence  # of all its inputs together
    inputs: list[int]
    # Which of them leak: all, those in `named`, or none unless they overlap or follow each other.
    extent: Literal["all", "named", "overlap", "combination"] | None = None
    named: dict[int, Evidence] = field(default_factory=dict)
    alone: Evidence = field(default_factory=Evidence)  # the inputs that showed that all leak

    @property
    def guilty(self) -> list[int]:
        return self.inputs if self.extent == "all" else sorted(self.named)

    @property
    def is_certain(self) -> bool:
        return bool(self.named) and all(each.is_each_time for each in self.named.values())

    @property
    def is_each_time(self) -> bool:
        return self.alone.is_each_time if self.extent == "all" else self.is_certain

    def clearing_count(self, inputs: int) -> int:
        """Return how many requests clear this many other inputs.

        Where the guilty leak each time that they are sent, another like them would show at once.
        """
        most_count = Trials.CERTAIN_CYCLES * inputs if self.is_certain else math.inf
        return int(min(self.evidence.clearing_count, most_count))

    @property
    def gain_per_cycle(self) -> float:
        if self.named and self.extent != "all":
            return sum(each.gain_per_request for each in self.named.values())
        return self.evidence.gain_per_request * len(self.inputs)


@dataclass
class Conclusion:
    basis: Basis | None = None  # none if nothing is known
    guilt: dict[str, Guilt] = field(default_factory=dict)  # by route
    joint_routes: list[str] = field(default_factory=list)  # they leak only together
    is_released_by_others: bool = False
    counts_blocks: bool = True  # or else it is an array, which takes a step only now and then
    idle_share: float = 0.0  # of its pace under load, with no request
    failures: list[str] = field(default_factory=list)  # if only requests that fail so leak
    cut_short: str = ""  # why, in words that follow "The search"


class Search:
    def __init__(self, bench: Bench, routes: Sequence[str], soaked_count: int) -> None:
        """Take each input's route, and how many inputs the measurement sent."""
        self._bench, self._tester = bench, Tester(bench)
        self._all = list(range(len(routes)))
        self._inputs_of: dict[str, list[int]] = {}
        for number, route in enumerate(routes):
            self._inputs_of.setdefault(route, []).append(number)
        self._soaked_count = soaked_count
        self._random = random.Random(0)
        self._mix = Evidence()
        self._knows_lag = False  # from a request that leaks, with nothing sent after it
        self._found = Conclusion()

    def run(self) -> Conclusion:
        found = self._found
        try:
            self._search()
        except SearchEndedError as error:
            found.cut_short = str(error)
            if found.guilt and not found.basis and not self._exceeds_mix(self._gain_per_cycle()):
                found.basis = "inputs"
        found.counts_blocks = self._tester.counts_blocks
        return found

    def _search(self) -> None:
        found = self._found
        self._allow_for_cache()
        if not self._reproduce():
            return
        found.idle_share = self._share_while_idle()
        if found.idle_share:
            found.basis = "no-request"
            return
        self._find_guilty_routes()
        if not (found.guilt or found.is_released_by_others) and self._reproduce_again():
            self._find_guilty_routes()
        apart = [it for each in found.guilt.values() for it in (each.alone, *each.named.values())]
        apart = [each for each in apart if each.trials and each.is_each_time]
        if found.is_released_by_others or self._is_released_by_others(
            self._gain_per_cycle(), apart
        ):
            found.basis, found.guilt = "combination", {}
        elif not found.guilt:
            self._explain_mix()
        elif any(each.guilty for each in found.guilt.values()):
            found.basis = "inputs"
            self._confirm_named()
            found.failures = self._failures_behind_leak()
        else:
            extents = {each.extent for each in found.guilt.values()}
            found.basis = "overlap" if extents == {"overlap"} else "combination"

    def _allow_for_cache(self) -> None:
        """See whether the leak's sites also fill a cache, or a variable for the latest result.

        A leaked block then adds to the level only when the cache lets go of it, during some other
        input's trial. So each trial is followed by enough requests to turn the cache over.
        """
        tester, life = self._tester, math.ceil(Trials.OUTLASTING_FACTOR * self._bench.longest_life)
        if not life:
            return
        tester.later = list(itertools.islice(itertools.cycle(self._all), life))
        count = Trials.OVERLAPPING_ROUNDS * self._bench.concurrency
        if not tester.send(self._random.choices(self._all, k=count)).released_blocks:
            tester.later = []

    def _reproduce(self) -> bool:
        """Send everything as the measurement did, to learn how often it leaks."""
        tester, least_left = self._tester, (1 - Trials.REPRODUCING_SHARE) * self._bench.seconds_left
        trials: list[Trial] = []
        sent_count = 0
        while self._mix.strikes < Trials.ENOUGH_STRIKES and (
            not trials
            or (sent_count < 2 * self._soaked_count and self._bench.seconds_left > least_left)
        ):
            trials.append(tester.send(tester.batch(self._all, sent_count)))
            tester.counts_blocks = sum(each.gained_blocks for each in trials) > 1
            self._mix = Evidence()
            for each in trials:
                tester.add(self._mix, each)
            sent_count = self._mix.sent_count
        return self._mix.gain > 0

    def _reproduce_again(self) -> bool:
        """Learn more of the mix, which may have struck often only by good luck."""
        self._bench.watch_all_sizes()
        count = Trials.ENOUGH_STRIKES * self._mix.sent_count
        return (
            self._tester.add(self._mix, self._tester.send(self._tester.batch(self._all, count))) > 0
        )

    def _share_while_idle(self) -> float:
        """Wait with nothing sent, and return the share of its pace at which it goes on leaking.

        What stops after a while shows how late a request can leak.
        """
        tester, trials = self._tester, self._mix.trials
        tester.learn_lag(trials[-1])
        busy_seconds = sum(it.sent[-1].ended_ns - it.sent[0].began_ns for it in trials) / 1e9
        busy_seconds += len(trials) * Trials.LEAST_PAUSE_SECONDS
        usual_seconds = Trials.ENOUGH_STRIKES * busy_seconds / self._mix.strikes
        usual_seconds = min(usual_seconds, Trials.IDLE_SHARE * self._bench.seconds_left)
        for least_seconds in Trials.IDLE_SECONDS:
            trial = tester.send([], pause=(seconds := max(least_seconds, usual_seconds)))
            if (gain := tester.gain_of(trial)) <= 0:
                return 0.0
            tester.learn_lag(trial)
        return gain / seconds / (self._mix.gain / busy_seconds)

    def _gain_per_cycle(self) -> float:
        return sum(each.gain_per_cycle for each in self._found.guilt.values())

    def _exceeds_mix(self, gain_per_cycle: float) -> bool:
        return gain_per_cycle > Trials.EXCESS_FACTOR * self._mix.gain_per_request * len(self._all)

    def _is_released_by_others(self, gain_per_cycle: float, apart: Iterable[Evidence]) -> bool:
        """Say whether inputs keep far more apart than in the mix, as an open with no close does."""
        is_sure = sum(each.strikes for each in apart) >= 2 * Trials.CLEARING_STRIKES
        if not (is_sure and self._exceeds_mix(gain_per_cycle)):
            return False
        # The mix was sent only until it had struck a few times, which may have been by bad luck.
        strikes_per_cycle = gain_per_cycle * self._mix.strikes / self._mix.gain
        count = len(self._all) * Trials.COMPARED_STRIKES / strikes_per_cycle
        again = Evidence()
        self._tester.add(again, self._tester.send(self._tester.batch(self._all, count)))
        if again.gain_per_request > self._mix.gain_per_request:
            self._mix = again
        self._found.is_released_by_others = self._exceeds_mix(gain_per_cycle)
        return self._found.is_released_by_others

    def _try_each_route(self) -> dict[str, Evidence]:
        if len(self._inputs_of) == 1:
            return dict.fromkeys(self._inputs_of, self._mix)
        tester, tried = self._tester, {}
        cycles = Trials.ENOUGH_STRIKES * self._mix.sent_count / self._mix.strikes / len(self._all)
        pause = Trials.LONG_PAUSE_SECONDS / len(self._inputs_of)
        for route, inputs in self._inputs_of.items():
            tried[route], batch = Evidence(), tester.batch(inputs, round(cycles) * len(inputs))
            tester.add(tried[route], tester.send(batch, pause=pause))
        return tried

    def _find_guilty_routes(self) -> None:
        tester, guilt, tried = self._tester, self._found.guilt, self._try_each_route()
        suspects = {route: each for route, each in tried.items() if each.gain > 0}
        gains = (it.gain_per_request * len(self._inputs_of[name]) for name, it in suspects.items())
        if self._is_released_by_others(sum(gains), suspects.values()):
            return
        for is_last_round in (False, False, True):
            for route in sorted(suspects, key=lambda each: -suspects[each].gain):
                self._narrow_route(route, suspects[route], 1 / len(suspects))
            others = [route for route in self._inputs_of if route not in guilt]
            inputs = sum(len(self._inputs_of[route]) for route in others)
            counts = (each.clearing_count(inputs) for each in guilt.values())
            count = max(counts, default=self._mix.clearing_count)
            is_cleared = suspects.keys() <= guilt.keys() and all(
                len(others) * tried[route].sent_count >= count for route in others
            )
            if not others or (guilt and is_cleared):
                return
            if not tester.test(self._evenly(others), count).leaks:
                return
            tests = {route: tester.test(self._inputs_of[route], count, 1) for route in others}
            suspects = {route: each for route, each in tests.items() if each.leaks}
            if guilt and (is_last_round or not suspects):
                self._found.cut_short = "could not tell why the other routes leak together"
            if not suspects:
                return

    def _evenly(self, routes: list[str]) -> list[int]:
        """Return these routes' inputs, with those of a small route repeated up to the mean."""
        groups = [self._inputs_of[each] for each in routes]
        mean = sum(map(len, groups)) // len(groups)
        return [number for each in groups for number in each * max(1, mean // len(each))]

    def _narrow_route(self, route: str, first: Evidence, effort: float) -> None:
        """Find which of a route's inputs leak. If it does not leak again, it is not guilty."""
        tester, guilt = self._tester, Guilt(first, self._inputs_of[route])
        count, rest, latest = first.clearing_count, guilt.inputs, first
        is_dense = count <= Trials.CHEAP_COUNT or len(rest) == 1
        if is_dense and self._all_leak(guilt, rest, effort):
            self._found.guilt[route] = guilt
            return
        for attempt in range(Trials.MOST_ROUNDS):
            cycles = max(count / len(guilt.inputs), Trials.PATIENCE_FACTOR**attempt)
            named_count = len(guilt.named)
            hinted = [each for each in tester.hints(latest) if each not in guilt.named]
            self._random.shuffle(hinted)
            self._name_guilty(route, guilt, hinted if len(guilt.inputs) > 1 else [], cycles)
            if not (rest := [each for each in guilt.inputs if each not in guilt.named]):
                guilt.extent, guilt.alone = "all", next(iter(guilt.named.values()))
                return
            needed = guilt.clearing_count(len(rest))
            latest = tester.test(rest, needed, pause=Trials.LONG_PAUSE_SECONDS, first_count=needed)
            if not latest.leaks:
                guilt.extent = "named"
                return
            self._found.guilt[route] = guilt
            if guilt.is_certain and len(guilt.named) > named_count:
                continue
            if not guilt.is_certain:  # it strikes by chance, and this says better how often
                guilt.evidence, count = latest, latest.clearing_count
            if not self._look_harder(guilt, rest, effort):
                return

    def _all_leak(self, guilt: Guilt, inputs: list[int], effort: float) -> bool:
        """Try inputs alone, the least suspect first, until one is innocent or many were not."""
        tester, count = self._tester, 2 * guilt.evidence.clearing_count
        hints, alone = tester.hints(guilt.evidence), Evidence()
        order = sorted(self._random.sample(inputs, len(inputs)), key=hints.__getitem__)
        least_left = self._bench.seconds_left - effort * Trials.SAMPLING_SECONDS
        wanted = effort * Trials.SAMPLED_INPUTS * min(1, Trials.CHEAP_COUNT / count)
        for tried_count, each in enumerate(order * (Trials.GUILTY_GAINS if len(order) == 1 else 1)):
            is_enough = tried_count >= max(Trials.GUILTY_GAINS, wanted)
            if is_enough and self._bench.seconds_left < least_left:
                break
            if not (evidence := tester.test([each], count, 1, is_in_turn=True)).leaks:
                return False
            for trial in evidence.trials:
                tester.add(alone, trial)
        guilt.extent, guilt.alone = "all", alone
        return True

    def _name_guilty(self, route: str, guilt: Guilt, inputs: list[int], cycles: float) -> None:
        """Try each input alone, after halving a group in which few leak."""
        tester = self._tester
        if len(inputs) > Trials.LEAST_HALVED_INPUTS:
            if not (together := tester.test(inputs, cycles * len(inputs), 1)).leaks:
                return
            if together.strike_share < 1 / (Trials.LEAST_HALVED_INPUTS * self._bench.concurrency):
                for half in (inputs[::2], inputs[1::2]):
                    self._name_guilty(route, guilt, half, cycles)
                return
        for each in inputs:
            evidence = tester.test([each], cycles, Trials.GUILTY_GAINS, is_in_turn=True)
            if evidence.leaks:
                guilt.named[each] = evidence
                self._found.guilt[route] = guilt
            if evidence.leaks and not self._knows_lag:
                self._knows_lag = True
                tester.learn_lag(tester.send([each], True, Trials.LONG_PAUSE_SECONDS))

    def _look_harder(self, guilt: Guilt, rest: list[int], effort: float) -> bool:
        """Explain inputs that leak together though no suspect did alone. Say whether one does."""
        tester, count, pause = (
            self._tester,
            guilt.evidence.clearing_count,
            Trials.LONG_PAUSE_SECONDS,
        )
        is_serial = self._bench.concurrency == 1
        self._bench.watch_all_sizes()  # a batch of one, say, has a size that the run never had
        if not (is_serial or tester.test(rest, 2 * count, 1, True, pause).leaks):
            guilt.extent = "overlap"
            return False
        if self._all_leak(guilt, rest, effort):
            return False
        # The leak may come well after the reply, and the births then point at other inputs.
        cycles, group = max(1.0, count / len(guilt.inputs)), rest
        while len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            leaking = (
                it for it in halves if tester.test(it, cycles * len(it), 1, pause=pause).leaks
            )
            group = next(leaking, [])
        if group:
            evidence = tester.test(group, 2 * cycles, Trials.GUILTY_GAINS, True, pause)
            if evidence.leaks:
                tester.learn_lag(evidence.trials[-1])
                guilt.named[group[0]] = evidence
                return True
        guilt.extent = "combination"
        return False

    def _confirm_named(self) -> None:
        """Try each named input once more, now that nothing else can still be leaking."""
        for route, guilt in list(self._found.guilt.items()):
            for each in self._random.sample(list(guilt.named), len(guilt.named)):
                count = 2 * guilt.named[each].clearing_count
                if guilt.extent != "all" and not self._tester.test([each], count, 1, True).leaks:
                    del guilt.named[each]
                    self._found.cut_short = "met an input that leaked at first, and then no more"
            if guilt.extent == "named" and not guilt.named:
                del self._found.guilt[route]
        self._found.basis = "inputs" if self._found.guilt else None

    def _failures_behind_leak(self) -> list[str]:
        """Return the ways in which the leaking requests failed, if none that succeeded leaked."""
        tester = self._tester
        guilty = [number for each in self._found.guilt.values() for number in each.guilty]
        outcomes = {way for each in guilty for way in tester.outcomes[each]}
        if None not in outcomes or len(outcomes) == 1:
            return sorted(filter(None, outcomes))
        ways: list[str | None] = []
        sent_count = failed_count = 0
        most_count = Trials.COMPARED_STRIKES / self._mix.strike_share
        while None not in ways and sent_count < most_count:
            trial = tester.send(tester.batch(guilty, sent_count, True), is_in_turn=True)
            ways += [each.failure for each in trial.leaking_requests()]
            sent_count += len(trial.sent)
            failed_count += sum(each.failure is not None for each in trial.sent)
            chance = (failed_count / sent_count) ** len(ways)
            if all(ways) and (chance < Trials.MOST_CHANCE or len(ways) >= Trials.COMPARED_STRIKES):
                return sorted(set(filter(None, ways)))
        return []

    def _explain_mix(self) -> None:
        """No route leaks alone, so leave out one after another for as long as the rest leak."""
        tester, count = self._tester, self._mix.clearing_count
        needed = list(self._inputs_of)
        if len(needed) == 1 or not tester.test(self._all, count).leaks:
            return
        self._found.basis = "combination"
        for route in self._inputs_of:
            kept = [each for each in needed if each != route]
            inputs = sorted(number for each in kept for number in self._inputs_of[each])
            if len(kept) > 1 and tester.test(inputs, count).leaks:
                needed = kept
        self._found.joint_routes = needed
        if self._bench.concurrency > 1 and not tester.test(self._all, 2 * count, 1, True).leaks:
            self._found.basis = "overlap"
