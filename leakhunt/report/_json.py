"""The result as JSON."""

import msgspec

from leakhunt.record._result import Result


def render_json(result: Result) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode() + "\n"
