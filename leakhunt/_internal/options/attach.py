"""The options of `attach`."""

import math
from dataclasses import dataclass

from .settings import DURATION, SWITCH, option
from .soak import StorageOptions

# memray slows the process, and holds up its exit, for as long as it tracks.
_MOST_MEMRAY_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class AttachOptions(StorageOptions):
    pid: int
    duration_seconds: float = option(
        DURATION, "How long to watch. Default: 10m.", key="duration", default=600.0
    )
    memray: bool = option(
        SWITCH,
        "Afterwards, load memray into the process for allocation stacks. It pauses and slows it.",
    )

    @property
    def memray_seconds(self) -> int:
        return min(_MOST_MEMRAY_SECONDS, math.ceil(self.duration_seconds))
