"""What the supervisor and the agent send each other, as JSON.

The agent may use only the standard library, so these are named tuples and typed dicts. mypy checks
both ends against them, and the supervisor validates all that it receives.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypedDict

_Address = int


class Orders(NamedTuple):
    """What to run. The agent waits for these before it loads any of the user's code."""

    scenario: str  # as the user typed it
    path: str | None
    parameters: Mapping[str, str] | None
    threads: int
    hidden_paths: list[str]  # their frames are left out of a traceback
    iterations: int | None = None
    seconds: float | None = None
    check_finite: bool = False
    keeps_private: bool = False
    harness: Any = None  # for the module that runs the loop, such as pytest's arguments


class SiteQuestion(TypedDict):
    is_python: bool
    blocks_per_iteration: float
    # Each sampled block's address and size, and where pointers to it were seen.
    blocks: list[tuple[_Address, int, list[_Address]]]
    # For each block, where pointers were seen that lead to it through other blocks, nearest first.
    far_pointers: list[list[_Address]]


class Request(TypedDict):
    """Asks what holds the blocks of the sites that grew."""

    sites: dict[str, SiteQuestion]
    arenas: list[tuple[_Address, int, int]]  # address, bytes and site of each large block
    collector_enabled: bool
    has_children: bool
    keeps_private: bool
    room_bytes: int
    iteration_bytes: int
    tracemalloc: bool
    most_extra_iterations: int
    has_native_growth: bool


class CacheAnswer(TypedDict):
    """A cache that states a bound, and which of one site's blocks it alone holds."""

    address: _Address
    holder: list[str]
    capacity: float
    room_factor: float
    sampled_share: float
    is_linked: bool
    own_bytes: int
    own_full_bytes: int
    # Each block's number, and the address of its entry, which is 0 in the cache's own containers.
    blocks: list[tuple[int, _Address]]


class SiteAnswer(TypedDict):
    """The fields that a recording's `Inspection` takes over, and then three that it does not."""

    types: dict[str, int]
    owners: int
    reachable: int
    in_garbage: int
    holder: list[str]
    is_cut_short: bool
    arena_bytes: float
    arena_sites: list[int]
    is_recycled: bool
    object_addresses: list[_Address | None]  # one for each block
    caches: list[CacheAnswer]
    uncached: list[int]  # the numbers of the blocks that something other than a cache holds


class Origin(NamedTuple):
    """Where tracemalloc saw a site's objects being made."""

    stack: list[tuple[str, str, int]]  # function, file and line
    stage: str | None


class Answers(NamedTuple):
    sites: dict[str, SiteAnswer]
    origins: dict[str, Origin]
    traced_lines: list[tuple[str, int, float]]  # file, line and bytes per iteration
    keepers: dict[int, list[str]]  # the chain to each one that was asked for


class Entries(NamedTuple):
    """The objects in one growing container that may keep native memory, the newest first."""

    objects: list[tuple[_Address, int]]  # each with its size
    total: int  # with those that are not listed


Shortfall = Literal["room", "memory", "time"]


class Cost(NamedTuple):
    added_bytes: int
    seconds: float
    stopped_by: Shortfall | None


# The agent's messages, in the order in which they can come.


class Invalid(NamedTuple):
    """The scenario is wrong as written."""

    message: str


class Loaded(NamedTuple):
    file: str | None


class InputsNamed(NamedTuple):
    """Iteration i is given input i, counted round and round."""

    names: list[str]


class Failed(NamedTuple):
    message: str
    details: str
    iteration: int | None
    stage: str


class Measured(NamedTuple):
    descriptor_limit: int
    thread_names: dict[int, str]


class More(NamedTuple):
    """A search for holders needs the program to do this much more work."""

    iterations: int


class MayKeep(NamedTuple):
    """The search waits while their pointers are followed, and is told whose chains are wanted."""

    containers: list[Entries]
    lone_objects: list[tuple[_Address, int]]
    types: list[tuple[_Address, int]]  # each with the bytes of an instance that are to be followed


class Inspected(NamedTuple):
    answers: Answers
    cost: Cost
    thread_names: dict[int, str]
    problem: str | None  # the type of an exception that ended the search


class Tried(NamedTuple):
    # Each input, when it began and ended, and whether its reply was an error. None if one raised.
    rows: list[tuple[int, int, int, bool]] | None


class Finished(NamedTuple):
    pass


class TurnTaken(NamedTuple):
    """From a timed process. Its setup counts as a first turn."""

    seconds: float = 0.0
    waited_seconds: float = 0.0
    ran_children: bool = False


class Timed(NamedTuple):
    """From a timed process, after its teardown."""

    stage_ns: dict[str, int]
    tallies: dict[str, dict[int, int]]  # by stage, how often each duration in ns was seen


Message = (
    Invalid
    | Loaded
    | InputsNamed
    | Failed
    | Measured
    | More
    | MayKeep
    | Inspected
    | Tried
    | Finished
    | TurnTaken
    | Timed
)
