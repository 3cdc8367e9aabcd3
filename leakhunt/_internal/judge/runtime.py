"""Defines what the judge may be told about a framework. The files under `runtimes/` tell it."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field

from ..model.recording import Frame, History, Recording, Site
from ..model.result import RunResult
from .remedies import Remedy
from .shapes.series import Suspect
from .shapes.trend import Floats
from .thresholds import Rss

# The allocating call, and the frames of the C++ runtime that may lie between it and its caller.
_INNERMOST_FRAMES = 3


@dataclass(frozen=True)
class OwnMemory:
    """What a runtime that shares the program's heap uses for itself. None of it is blamed."""

    sites: frozenset[int]
    mapped: Floats  # its resident mappings, at each checkpoint
    slack_bytes: float  # the allocator's slack that it explains
    managed: Floats | None = None  # what is live on its collected heap, if that can be read


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """What is known of one framework. All is optional, and it is used in this order."""

    # Claims a frame that would otherwise be taken for the user's. It is asked of every recording.
    owns: Callable[[Frame], bool] = lambda frame: False
    # Picks, from a recording's frames, those of dependencies that no single frame gives away.
    find_dependencies: Callable[[Recording], Set[Frame]] = lambda recording: frozenset()
    is_in: Callable[[Recording], bool] = lambda recording: True
    # Names a heap that it keeps and the probe cannot read, and gives the remedy.
    unread_heap: Callable[[Recording], tuple[str, str] | None] = lambda recording: None
    # Cuts off the part of a recording that should not be judged.
    trim: Callable[[Recording], Recording] = lambda recording: recording
    own_memory: Callable[[Recording], OwnMemory] | None = None
    # Python types whose memory grows only when Python code replaces the object.
    array_types: tuple[str, ...] = ()
    # Given suspects, fastest first, picks those to search for holders. By default, all that grow.
    choose_to_inspect: Callable[[Recording, list[Suspect]], list[Suspect]] | None = None
    # Drops or doubts suspects, and may add to the notes that it is given.
    review: Callable[[Recording, list[Suspect], list[str]], list[Suspect]] | None = None
    # Adds measurements, suggestions and advice, before the rules see the result.
    describe: Callable[[Recording, RunResult], None] = lambda recording, run: None
    # Its usual faults, the most particular first. One that applies replaces a finding's advice.
    remedies: tuple[Remedy, ...] = ()
    # Adds to the summary and the advice, once there is a verdict. It must not change that.
    amend: Callable[[RunResult], None] = lambda run: None
    # For reports: labelled rows, and bands that are added to the chart of RSS or replace its own.
    facts: Callable[[RunResult], list[tuple[str, str]]] = lambda run: []
    bands: Callable[[History], dict[str, Floats]] = lambda history: {}
    band_titles: Mapping[str, str] = field(default_factory=dict)
    # For the head of the page: a label, a figure and a remark for each.
    figures: Callable[[RunResult], list[tuple[str, str, str]]] = lambda run: []


def own_memory_of(recording: Recording, runtimes: Iterable[Runtime]) -> OwnMemory | None:
    return next((each.own_memory(recording) for each in runtimes if each.own_memory), None)


def remedies_of(runtimes: Iterable[Runtime]) -> list[Remedy]:
    return [remedy for runtime in runtimes for remedy in runtime.remedies]


def sites_in(recording: Recording, library: str) -> list[Site]:
    """Return the sites that allocate in a library whose name contains `library`."""
    frames = {at for at, frame in enumerate(recording.frames) if library in (frame.library or "")}
    return [
        site for site in recording.sites if frames.intersection(site.stack[-_INNERMOST_FRAMES:])
    ]


def worthwhile_bytes(run: RunResult) -> float:
    """Return the least saving that is worth a suggestion."""
    return max(Rss.WORTHWHILE_BYTES, Rss.WORTHWHILE_SHARE * run.rss)
