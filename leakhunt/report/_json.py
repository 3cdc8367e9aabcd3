"""The result as JSON."""

import msgspec

from leakhunt.record._published import publish


def render_json(result: msgspec.Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(publish(result))).decode() + "\n"
