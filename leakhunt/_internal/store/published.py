"""A result as others see it: where iterations are unknown, all that speaks of them is null."""

from typing import Any

import msgspec

from leakhunt._internal.model.axis import TICKS_PER_HOUR
from leakhunt._internal.model.result import Result


def needs_iterations(field: str) -> bool:
    return field == "interval" or ("iteration" in field and field != "iterations_per_second")


def _without_ticks(value: Any, is_clock: bool = False) -> Any:
    if isinstance(value, list | tuple):
        return [_without_ticks(each, is_clock) for each in value]
    if not isinstance(value, dict):
        return value
    is_clock = is_clock or value.get("counted_by") == "clock"
    return {
        name: None if is_clock and needs_iterations(str(name)) else _without_ticks(each, is_clock)
        for name, each in value.items()
    }


def publish(result: msgspec.Struct) -> Any:
    return _without_ticks(msgspec.to_builtins(result))


def _with_ticks(value: Any, is_clock: bool = False) -> Any:
    if isinstance(value, list):
        return [_with_ticks(each, is_clock) for each in value]
    if not isinstance(value, dict):
        return value
    is_clock = is_clock or value.get("counted_by") == "clock"
    fields: dict[str, Any] = {
        name: 0 if is_clock and needs_iterations(name) else _with_ticks(each, is_clock)
        for name, each in value.items()
    }
    if is_clock and "hourly_interval" in fields:
        fields["per_iteration"] = fields["per_hour"] / TICKS_PER_HOUR
        fields["interval"] = [each / TICKS_PER_HOUR for each in fields["hourly_interval"]]
    return fields


def read_published(text: str) -> Result:
    """The rates of its leaks are restored. Moments that were left out read as zero."""
    try:
        return msgspec.convert(_with_ticks(msgspec.json.decode(text)), Result)
    except (KeyError, TypeError) as error:
        raise msgspec.ValidationError("a leak has no rate") from error
