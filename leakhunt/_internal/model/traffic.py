"""The requests that are sent to a command."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class InputFile(NamedTuple):
    path: Path
    digest: str  # shows whether its lines have moved
    holds: Literal["requests", "bodies"]
    unit: Literal["line", "entry", "file"]  # what one input is in it


class Source(NamedTuple):
    """Where the user wrote an input."""

    file: InputFile
    line: int  # counted from 1


class Request(NamedTuple):
    origin: Origin
    method: str
    target: str  # the path, with any query
    headers: dict[str, str]  # by names in title case
    body: bytes | None
    source: Source | None = None

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]


@dataclass(frozen=True)
class Traffic:
    requests: list[Request]  # sent in turn, again and again
    headers: dict[str, str]  # of every request, in place of its own
    concurrency: int

    @property
    def keeps_alive(self) -> bool:
        return self.headers.get("Connection", "").lower() == "keep-alive"


@dataclass(frozen=True, kw_only=True)
class Input:
    """One of the things that a workload is given in turn, and that may be sent apart."""

    route: str = ""  # as it may be stored; empty where there are no routes
    source: Source | None = None
    name: str | None = None  # a scenario's own word for it
    body: bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    query: str = ""


class Sent(NamedTuple):
    """One input of a trial. The times are the monotonic clock's."""

    input: int
    began_ns: int
    ended_ns: int
    failure: str | None
    had_reply: bool = True
