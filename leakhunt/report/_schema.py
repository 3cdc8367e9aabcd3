"""The JSON Schema of the result, made from its types so that the two cannot differ."""

import json

import msgspec

from leakhunt.record._result import Result


def render_schema() -> str:
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "leakhunt result",
        "description": "result.json, and the output of --json. Later releases may add fields.",
        **msgspec.json.schema(Result),
    }
    return json.dumps(schema, indent=2) + "\n"
