"""What sets a leak off: which routes, inputs or iterations."""

from typing import Literal

from msgspec import Struct

# The search found inputs that leak alone, or found that none does. The last two were only observed.
Basis = Literal["inputs", "overlap", "combination", "no-request", "labels", "iterations"]


class GuiltyInput(Struct, frozen=True):
    """A line of one of the user's files, or an input that a scenario has named."""

    file: str | None = None
    line: int | None = None  # counted from 1; in a HAR file, the entry
    name: str | None = None


class Trigger(Struct, kw_only=True):
    routes: list[str] = []
    inputs: list[GuiltyInput] = []  # empty if all of those routes' inputs leak
    on_failure: bool = False  # only requests that fail leak
    iterations: list[int] = []  # the first few of a scenario's that leaked
    basis: Basis
    is_complete: bool = True  # if not, others may leak too, and empty `inputs` means unknown
    text: str


class GuiltyLines(Struct):
    """Where the requests that leak can be read again. Nothing of their content is stored."""

    file: str  # as the user gave it
    absolute_path: str
    digest: str  # of the lengths of its lines
    holds: Literal["requests", "bodies"]
    lines: list[int]


class FoundTrigger(Struct):
    """What the search made of one leak."""

    trigger: Trigger
    lines: list[GuiltyLines] = []
