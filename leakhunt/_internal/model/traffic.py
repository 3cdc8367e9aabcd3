"""The requests that are sent to a command."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    url: str
    method: str
    headers: dict[str, str]
    bodies: list[tuple[bytes, str]]  # each with its content type
    concurrency: int

    @property
    def keeps_alive(self) -> bool:
        return self.headers.get("Connection", "").lower() == "keep-alive"
