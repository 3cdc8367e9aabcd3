"""The requests that are sent to a command."""

from dataclasses import dataclass
from typing import NamedTuple


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int


class Request(NamedTuple):
    origin: Origin
    method: str
    target: str  # the path, with any query
    headers: dict[str, str]  # by names in title case
    body: bytes | None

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
