"""What a session tells its caller while it runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.launch import Launch
from ..model.recording import Recording, Run
from ..model.result import RunResult


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a workload stands."""

    activity: str
    seconds: float  # since its work began
    pause_seconds: float  # until it is worth polling again
    iterations: int = 0
    memory_bytes: int = 0
    native_bytes: int = 0
    python_bytes: int = 0
    used_share: float = 0.0  # of the room under its memory limit, since its work began
    may_have_stalled: bool = False
    is_at_end: bool = False  # it keeps its own length, and has come to it
    # The session adds these for its listener.
    allocator: str = ""
    done_share: float | None = None  # none where the length is not known
    seconds_left: float | None = None


class Standing(NamedTuple):
    """What a monitor knows of one living process."""

    verdicts: Sequence[tuple[Recording, RunResult]]  # on one span, or on one for each leak
    levels: Recording  # its latest totals, with no stacks


class Listener:
    """Hears of a soak as it goes. This one ignores it all."""

    def on_progress(self, progress: Progress) -> None:
        pass

    def on_remark(self, text: str) -> None:
        pass

    def on_snapshot(self, snapshot: Run) -> None:
        """Take what was just saved of one tree, not yet assembled. A slow listener gets fewer."""

    def on_standings(self, launch: Launch, standings: list[Standing]) -> None:
        """Take a monitor's verdicts, which spares judging its snapshots again."""
