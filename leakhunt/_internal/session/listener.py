"""What a session tells its caller while it runs."""

from dataclasses import dataclass

from ..model.recording import Run


@dataclass(frozen=True, kw_only=True)
class Progress:
    allocator: str
    activity: str
    iterations: int
    done_share: float | None  # none where the length is not known
    seconds_left: float | None
    rss_bytes: int
    native_bytes: int
    python_bytes: int


class Listener:
    """Hears of a soak as it goes. This one ignores it all."""

    def on_progress(self, progress: Progress) -> None:
        pass

    def on_remark(self, text: str) -> None:
        pass

    def on_snapshot(self, snapshot: Run) -> None:
        """Take what was just saved of one tree, not yet assembled. A slow listener gets fewer."""
