"""Says what the inputs that leak have in common, and the others lack. It quotes no value."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import parse_qsl

from ...model.traffic import Input
from ...privacy.values import is_plain_name

_DEEPEST_FIELD = 3
# With fewer ways to pick the guilty from all the inputs, some field is extreme in them by chance.
_LEAST_WAYS_TO_PICK = 10
_ONE = {"they": "it", "They": "It", "have": "has", "lack": "lacks", "are": "is"}
_NUMBER_WORDS = ("", "", "two", "three", "four", "five", "six", "seven", "eight", "nine")

_Parts = dict[str, object]
_NameTest = Callable[[str], bool]


def _fields(
    content: object, may_name: _NameTest, path: str = "", depth: int = _DEEPEST_FIELD
) -> Iterator[tuple[str, object]]:
    if isinstance(content, dict) and depth:
        for name in filter(may_name, content):
            yield f"the field {path}{name}", content[name]
            yield from _fields(content[name], may_name, f"{path}{name}.", depth - 1)


def _parts_of(given: Input, may_name: _NameTest) -> _Parts:
    """Return an input's headers, parameters and fields, by the words that name each."""
    headers = filter(is_plain_name, given.headers)
    parts: _Parts = {f"the {name} header": given.headers[name] for name in headers}
    for name, value in parse_qsl(given.query, keep_blank_values=True):
        if may_name(name):
            parts[f"the query parameter {name}"] = value
    with contextlib.suppress(ValueError, RecursionError):
        parts |= _fields(json.loads(given.body or b""), may_name)
    # The names go into a format.
    return {name.replace("{", "{{").replace("}", "}}"): value for name, value in parts.items()}


def _extreme(guilty: Sequence[float], innocent: Sequence[float], high: str, low: str) -> str | None:
    return high if min(guilty) > max(innocent) else low if max(guilty) < min(innocent) else None


def _measure(value: object) -> float | None:
    if isinstance(value, str | list):
        return len(value)
    return value if type(value) in (int, float) and isinstance(value, int | float) else None


def _by_presence(name: str, guilty: list[_Parts], innocent: list[_Parts]) -> str | None:
    has_it = {name in each for each in guilty}
    if len(has_it) > 1 or any((name in each) in has_it for each in innocent):
        return None
    return f"Only {{they}} {{{'have' if True in has_it else 'lack'}}} {name}."


def _by_value(name: str, guilty: list[_Parts], innocent: list[_Parts]) -> str | None:
    values = [each.get(name) for each in guilty]
    others = [each.get(name) for each in innocent]
    if any(each != values[0] for each in values) or values[0] in others:
        return None
    if values[0] in ("", [], {}, None):
        return f"Only {{they}} {{have}} nothing in {name}."
    # Where every input has a value of its own, as of an id, one input's value says nothing.
    is_telling = len(values) > 1 or 2 * len(set(map(repr, others))) <= len(others)
    return f"Only {{they}} {{have}} a certain value of {name}." if is_telling else None


def _by_measure(name: str, guilty: list[_Parts], innocent: list[_Parts]) -> str | None:
    own, others = ([_measure(each.get(name)) for each in side] for side in (guilty, innocent))
    ways_to_pick = math.comb(len(own) + len(others), len(own))
    if None in own or None in others or ways_to_pick < _LEAST_WAYS_TO_PICK:
        return None
    words = (
        ("longest", "shortest")
        if isinstance(guilty[0][name], str | list)
        else ("highest", "lowest")
    )
    extreme = _extreme([it or 0 for it in own], [it or 0 for it in others], *words)
    return extreme and f"{{They}} {{have}} the {extreme} value{'s' * (len(own) > 1)} of {name}."


def _by_size(guilty: Sequence[Input], innocent: Sequence[Input]) -> str | None:
    own, others = ([len(it.body or it.query) for it in side] for side in (guilty, innocent))
    count = _NUMBER_WORDS[len(own)] if len(own) < len(_NUMBER_WORDS) else f"{len(own):,}"
    # A longer word in one field makes the body longer too, but only by a little.
    is_plain = max(*own, *others) >= 2 * min(*own, *others)
    extreme = _extreme(own, others, "longest", "shortest") if is_plain else None
    return extreme and " ".join(filter(None, ("{They} {are} the", count, f"{extreme}.")))


def describe_likeness(
    guilty: Sequence[Input], innocent: Sequence[Input], may_name: _NameTest
) -> str | None:
    """Return a sentence on the plainest thing that sets the guilty inputs apart, if any does."""
    if not (guilty and innocent):
        return None
    own, others = ([_parts_of(each, may_name) for each in side] for side in (guilty, innocent))
    names = list(dict.fromkeys([*own[0], *others[0]]))

    def first_by(rule: Callable[[str, list[_Parts], list[_Parts]], str | None]) -> str | None:
        return next(filter(None, (rule(name, own, others) for name in names)), None)

    sentence = first_by(_by_presence) or _by_size(guilty, innocent)
    sentence = sentence or first_by(_by_value) or first_by(_by_measure)
    return sentence and sentence.format_map(_ONE if len(guilty) == 1 else {it: it for it in _ONE})
