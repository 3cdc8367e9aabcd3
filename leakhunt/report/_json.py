"""The result as JSON."""

from typing import Any

import msgspec

from leakhunt.record._published import publish
from leakhunt.record._quotes import QUOTE_NOTICE

NOTICE_FIELD = "notice"
_FAILURE_FIELDS = ("failure", "first_error")


def _mark_failures(value: Any) -> None:
    """Add the notice to each failure, whose message and details are the workload's own text."""
    if isinstance(value, list):
        for each in value:
            _mark_failures(each)
    elif isinstance(value, dict):
        for name, each in value.items():
            if name in _FAILURE_FIELDS and isinstance(each, dict):
                each[NOTICE_FIELD] = QUOTE_NOTICE
            else:
                _mark_failures(each)


def render_json(result: msgspec.Struct) -> str:
    published = publish(result)
    _mark_failures(published)
    return msgspec.json.format(msgspec.json.encode(published)).decode() + "\n"
