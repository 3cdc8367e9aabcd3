"""Converts a result to and from its JSON, which has null for iterations where the clock counted."""

import functools
from collections.abc import Iterator
from typing import Any, get_args, get_type_hints

import msgspec

from ..model.axis import TICKS_PER_HOUR
from ..model.recording import BY_ITERATION, Failure
from ..model.result import Finding, Result
from ..privacy.quotes import QUOTE_NOTICE

NOTICE_FIELD = "notice"


@functools.cache
def iteration_fields(struct: type) -> list[str]:
    """Return the names of the fields that are declared `ByIteration`."""
    hints = get_type_hints(struct, include_extras=True)
    return [name for name, hint in hints.items() if BY_ITERATION in get_args(hint)]


def _struct_in(hint: Any) -> type | None:
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct):
        return hint
    return next(filter(None, map(_struct_in, get_args(hint))), None)


@functools.cache
def nested_structs(struct: type) -> dict[str, type]:
    """Return the type of each field that holds a struct, or a list of them."""
    hints = get_type_hints(struct)
    return {name: inner for name, hint in hints.items() if (inner := _struct_in(hint))}


def _objects(
    struct: type, value: Any, is_clock: bool = False
) -> Iterator[tuple[type, dict[str, Any], bool]]:
    """Yield each JSON object with its type, and whether its process was counted by the clock."""
    if isinstance(value, list | tuple):
        for each in value:
            yield from _objects(struct, each, is_clock)
    elif isinstance(value, dict):
        is_clock = is_clock or value.get("counted_by") == "clock"
        yield struct, value, is_clock
        for name, inner in nested_structs(struct).items():
            yield from _objects(inner, value.get(name), is_clock)


def publish(result: msgspec.Struct) -> Any:
    published = msgspec.to_builtins(result)
    for struct, fields, is_clock in _objects(type(result), published):
        if is_clock:
            fields.update(dict.fromkeys(iteration_fields(struct)))
        if struct is Failure:  # its message and details are the workload's own text
            fields[NOTICE_FIELD] = QUOTE_NOTICE
    return published


def _restore_finding(fields: dict[str, Any]) -> None:
    try:
        fields["per_iteration"] = fields["per_hour"] / TICKS_PER_HOUR
        fields["interval"] = [each / TICKS_PER_HOUR for each in fields["hourly_interval"]]
    except (KeyError, TypeError) as error:
        raise msgspec.ValidationError("a leak has no rate") from error
    # Older results have null for the share of a type with "iteration" in its name.
    if isinstance(types := fields.get("types"), dict):
        fields["types"] = {name: share or 0 for name, share in types.items()}


def read_published(text: str) -> Result:
    """Restore each leak's rate from its hourly one. Other fields that were null read as zero."""
    published = msgspec.json.decode(text)
    for struct, fields, is_clock in _objects(Result, published):
        if is_clock:
            fields.update({name: 0 for name in iteration_fields(struct) if name in fields})
            if struct is Finding:
                _restore_finding(fields)
    return msgspec.convert(published, Result)
