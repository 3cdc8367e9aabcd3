"""Gives the result as JSON, and its JSON Schema."""

import json
from typing import Any

import msgspec

from leakhunt._internal.model.result import Result
from leakhunt._internal.privacy.quotes import QUOTE_NOTICE
from leakhunt._internal.store.published import needs_iterations, publish

NOTICE_FIELD = "notice"
_FAILURE_FIELDS = ("failure", "first_error")
_NULL_BY_THE_CLOCK = ("RunResult", "Finding", "Growth")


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


def render_schema() -> str:
    schema: dict[str, Any] = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "leakhunt result",
        "description": "result.json, and the output of --json. Later releases may add fields.",
        **msgspec.json.schema(Result),
    }
    for name in _NULL_BY_THE_CLOCK:
        fields = schema["$defs"][name]["properties"]
        for field in filter(needs_iterations, fields):
            if "anyOf" not in fields[field]:
                fields[field] = {"anyOf": [fields[field], {"type": "null"}]}
    schema["$defs"]["Failure"]["properties"][NOTICE_FIELD] = {
        "type": "string",
        "description": "Warns that `message` and `details` quote the workload's own text.",
    }
    return json.dumps(schema, indent=2) + "\n"
