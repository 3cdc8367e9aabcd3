"""Opens the tables, the journal and the agent's messages of one probed process and exec."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec

from ...agent.channel import message_name
from ...agent.messages import Message
from ...model.names import printable
from .journal import Journal
from .tables import Tables

_MESSAGE_TYPES = {each.__name__: each for each in get_args(Message)}


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _without_surrogates(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_surrogates(each) for each in value]
    return printable(value) if isinstance(value, str) else value


def decode_message(text: bytes) -> Message:
    name, fields = _without_surrogates(json.loads(text))
    message: Message = msgspec.convert(fields, _MESSAGE_TYPES[name], str_keys=True)
    return message


def send_file(mailbox: Path, name: str, content: object) -> None:
    partial = mailbox / f"{name}.partial"
    with partial.open("x") as file:
        json.dump(content, file)
    partial.rename(mailbox / name)


class ProbedProcess:
    def __init__(self, stem: Path) -> None:
        """The probe's files all begin with `stem`, whose name is the pid and the exec."""
        self.stem = stem
        self.pid = int(stem.name.partition("-")[0])
        self.journal = Journal(stem)
        self.tables: Tables | None = None
        self.tables_file = stem.with_suffix(".tables")
        self.mailbox = stem.with_suffix(".mail")
        self._received = 0

    def catch_up(self) -> None:
        if self.tables is None and self.tables_file.exists():
            self.tables = Tables.open_if_ready(self.tables_file)
        self.journal.catch_up()

    def messages(self) -> Iterator[Message]:
        while (path := self.mailbox / message_name(self._received)).exists():
            self._received += 1
            yield decode_message(path.read_bytes())
