"""Turns a search's conclusion into a trigger, with the sentences that a user reads."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from ...model.domains import Kind
from ...model.names import printable
from ...model.traffic import Input
from ...model.trigger import GuiltyInput, Trigger
from ...model.units import format_amount
from ..thresholds import Trials
from .likeness import describe_likeness
from .search import Conclusion, Guilt

_MOST_LISTED = 8
_NO_SINGLE_INPUT = "No single input explains it"
_PLURALS = {"line": "lines", "entry": "entries"}


def listed(words: Sequence[str]) -> str:
    if len(words) > _MOST_LISTED:
        words = [*words[: _MOST_LISTED - 1], f"{len(words) - _MOST_LISTED + 1:,} more"]
    if any(", " in each for each in words):
        return "; ".join(words)
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def leak_verb(subjects: Sequence[object]) -> str:
    return "leaks" if len(subjects) == 1 else "leak"


def _places(guilty: list[Input], names_files: bool) -> str:
    if not all(each.source for each in guilty):
        return listed([each.name or "one of the URLs" for each in guilty])
    sources = dict.fromkeys(each.source for each in guilty if each.source)
    places: list[str] = []
    for file, group in itertools.groupby(sources, lambda each: each.file):
        name, lines = printable(str(file.path)), [str(each.line) for each in group]
        if file.unit == "file":
            places.insert(0, name)
        else:
            unit = file.unit if len(lines) == 1 else _PLURALS[file.unit]
            places.append(f"{unit} {listed(lines)}" + f" of {name}" * names_files)
    return listed(places)


class _Describer:
    def __init__(
        self,
        found: Conclusion,
        inputs: Sequence[Input],
        kind: Kind,
        scale: float | None,
        may_name: Callable[[str], bool],
    ) -> None:
        self._may_name = may_name
        self._found, self._inputs, self._kind, self._scale = found, inputs, kind, scale
        self._routes = list(dict.fromkeys(each.route for each in inputs))
        self._names_files = len({each.source.file for each in inputs if each.source}) > 1

    def _amount_each(self, guilt: Guilt) -> str:
        """Say how much a request that leaks leaves behind, and how often one does."""
        tried = [guilt.alone] if guilt.extent == "all" else list(guilt.named.values())
        if not (self._found.counts_blocks and self._scale):
            return ""
        if not guilt.is_each_time:
            return ", though not every time"
        amounts = [
            statistics.median(each.gained_amount / len(each.sent) for each in own)
            for evidence in tried
            if (own := [each for each in evidence.trials if each.gained_amount > 0])
        ]
        if not amounts:  # they replaced larger blocks
            return ""
        amount = format_amount(self._kind, self._scale * statistics.mean(amounts))
        is_even = self._scale == 1 and max(amounts) < Trials.EVEN_FACTOR * min(amounts)
        return f", {'about ' * (not is_even)}{amount} each{' time' * (len(guilt.named) == 1)}"

    def _extent(self, guilt: Guilt, whose: str) -> str:
        total = len(guilt.inputs)
        if guilt.extent == "all":
            if not guilt.alone.is_each_time:
                is_seldom = self._found.counts_blocks
                return "in some requests, " * is_seldom + "whatever the input"
            tried = {each.input for trial in guilt.alone.trials for each in trial.sent}
            if len(tried | guilt.named.keys()) < total:
                share = f"all {len(tried):,} that were tried of {whose} {total:,} inputs"
                return f"for {share}{self._amount_each(guilt)}"
            return f"in every request{self._amount_each(guilt)}"
        if guilt.named:
            places = _places([self._inputs[at] for at in guilt.guilty], self._names_files)
            count = "at least " * (guilt.extent != "named") + f"{len(guilt.named):,}"
            return f"{count} of {whose} {total:,} inputs, {places}{self._amount_each(guilt)}"
        return {
            "overlap": "only when its requests overlap",
            "combination": "only when different inputs follow each other",
            None: "for inputs that were not found",
        }[None if guilt.extent == "named" else guilt.extent]

    def _without_routes(self, guilt: Guilt) -> str:
        extent = self._extent(guilt, "the")
        if guilt.extent == "all" or not guilt.named:
            return f"It leaks {extent.replace('request', 'iteration')}."
        extent = extent.replace(" inputs, ", f" inputs {leak_verb(guilt.guilty)}: ", 1)
        return f"{extent[0].upper()}{extent[1:]}."

    def _likeness(self) -> str | None:
        guilts = list(self._found.guilt.values())
        if any(each.extent != "named" for each in guilts):
            return None
        guilty = [self._inputs[at] for each in guilts for at in each.guilty]
        innocent = [self._inputs[at] for it in guilts for at in it.inputs if at not in it.named]
        return describe_likeness(guilty, innocent, self._may_name)

    def _of_inputs(self, is_complete: bool) -> list[str | None]:
        guilt, failures = self._found.guilt, self._found.failures
        routes = [each for each in self._routes if each in guilt]
        only = "Only " * (is_complete and len(routes) < len(self._routes))
        if routes == [""]:
            sentences = [self._without_routes(guilt[""])]
        elif len(routes) == 1:
            sentences = [f"{only}{routes[0]} leaks: {self._extent(guilt[routes[0]], 'its')}."]
        elif len(routes) == len(self._routes) and all(it.extent == "all" for it in guilt.values()):
            sentences = ["Every route leaks, whatever the input."]
        elif all(each.extent == "all" for each in guilt.values()):
            sentences = [f"{only}{listed(routes)} leak, whatever the input."]
        else:
            sentences = [f"{only}{listed(routes)} leak."]
            sentences += [
                f"{it}: {self._extent(guilt[it], 'its')}." for it in routes[:_MOST_LISTED]
            ]
        failing = f"Only requests that fail leak: {listed(failures)}." if failures else None
        return [*sentences, self._likeness(), failing]

    def _of_several(self) -> str:
        found = self._found
        if found.is_released_by_others:
            return f"{_NO_SINGLE_INPUT}: most of what some requests keep, others release."
        routes = [each for each in (*found.joint_routes, *found.guilt) if each]
        requests = f"requests to {listed(routes)}" if routes else "different requests"
        how = "overlap" if found.basis == "overlap" else "follow each other"
        different = "different " * bool(routes and found.guilt and found.basis != "overlap")
        return f"{_NO_SINGLE_INPUT}: it leaks only when {different}{requests} {how}."

    def _of_no_request(self) -> str:
        share = self._found.idle_share
        if share >= Trials.TIMED_SHARE:
            return (
                "The leak goes on for seconds while no request is sent, so look for a timer or a "
                "backlog of work."
            )
        return (
            f"About {max(0.01, share):.0%} of it goes on while no request is sent, so look for a "
            "timer. That hides which requests cause the rest."
        )

    def trigger(self) -> Trigger:
        found = self._found
        assert found.basis is not None
        extents = {each.extent for each in found.guilt.values()}
        is_settled = found.basis != "inputs" or extents <= {"all", "named"}
        # A backlog of work that outlasts the wait looks just like a timer.
        is_complete = is_settled and not found.cut_short and found.basis != "no-request"
        sentences: list[str | None]
        if found.basis == "inputs":
            sentences = self._of_inputs(is_complete)
        elif found.basis == "no-request":
            sentences = [self._of_no_request()]
        else:
            sentences = [self._of_several()]
        if found.cut_short:
            sentences.append(f"The search {found.cut_short}, so this may not be all.")
        elif not is_settled:
            sentences.append("Other inputs leak too, though not when each is sent alone.")
        named = (
            guilty_inputs(found, self._inputs) if any(extents - {"all"}) or None in extents else []
        )
        return Trigger(
            routes=[it for it in self._routes if it and it in (*found.guilt, *found.joint_routes)],
            inputs=list(dict.fromkeys(filter(None, map(_as_published, named)))),
            on_failure=bool(found.failures),
            basis=found.basis,
            is_complete=is_complete,
            text=" ".join(filter(None, sentences)),
        )


def _as_published(given: Input) -> GuiltyInput | None:
    if source := given.source:
        return GuiltyInput(printable(str(source.file.path)), source.line)
    return GuiltyInput(name=given.name) if given.name else None


def guilty_inputs(found: Conclusion, inputs: Sequence[Input]) -> list[Input]:
    numbers = (number for each in found.guilt.values() for number in each.guilty)
    return [inputs[number] for number in sorted(numbers)]


def describe_trigger(
    found: Conclusion,
    inputs: Sequence[Input],
    kind: Kind,
    scale: float | None,
    may_name: Callable[[str], bool],
) -> Trigger:
    """`scale` is the finding's rate over that of the sites which the trials watched, if known."""
    return _Describer(found, inputs, kind, scale, may_name).trigger()
