"""The JSON Schema of the result, made from its types so that the two cannot differ."""

import json
from typing import Any

import msgspec

from leakhunt.record._published import needs_iterations
from leakhunt.record._result import Result
from leakhunt.report._json import NOTICE_FIELD

_NULL_BY_THE_CLOCK = ("RunResult", "Finding", "Growth")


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
