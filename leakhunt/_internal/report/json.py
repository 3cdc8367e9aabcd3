"""Gives the result as JSON, and its JSON Schema."""

import json
from typing import Any

import msgspec

from ..model.result import Result
from ..store.published import NOTICE_FIELD, iteration_fields, nested_structs, publish


def render_json(result: msgspec.Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(publish(result))).decode() + "\n"


def render_schema() -> str:
    schema: dict[str, Any] = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "leakhunt result",
        "description": "result.json, and the output of --json. Later releases may add fields.",
        **msgspec.json.schema(Result),
    }
    structs: list[type] = [Result]
    for struct in structs:
        structs += [each for each in nested_structs(struct).values() if each not in structs]
        fields = schema["$defs"][struct.__name__]["properties"]
        for field in iteration_fields(struct):
            if "anyOf" not in fields[field]:
                fields[field] = {"anyOf": [fields[field], {"type": "null"}]}
    schema["$defs"]["Failure"]["properties"][NOTICE_FIELD] = {
        "type": "string",
        "description": "Warns that `message` and `details` quote the workload's own text.",
    }
    return json.dumps(schema, indent=2) + "\n"
