"""What `attach` is asked to do."""

import math
from dataclasses import dataclass
from pathlib import Path

DEFAULT_SECONDS = 600.0
# memray slows the process, and holds up its exit, for as long as it tracks.
_MOST_MEMRAY_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class AttachOptions:
    pid: int
    duration_seconds: float = DEFAULT_SECONDS
    memray: bool = False
    out: Path | None = None
    keeps_private: bool = False

    @property
    def memray_seconds(self) -> int:
        return min(_MOST_MEMRAY_SECONDS, math.ceil(self.duration_seconds))
