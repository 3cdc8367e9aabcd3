"""The result as JSON."""

import msgspec


def render_json(result: msgspec.Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode() + "\n"
