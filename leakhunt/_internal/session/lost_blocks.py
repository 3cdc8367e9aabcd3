"""Takes a quick look, while a process runs, at whether anything points to a leak's blocks."""

from ..judge.thresholds import Stopping
from ..sources import procfs
from ..sources.probe.pointer_scan import count_pointed_at
from ..sources.probe.recorder import Recorder

_MOST_BLOCKS = 200
# The next look at the run is a few seconds away, and would settle it too.
_PATIENCE_SECONDS = 1.0


def seem_lost(recorder: Recorder, sites: list[int]) -> bool:
    by_site = recorder.reading.samples_by_site
    sampled = (by_site[site] for site in sites if site in by_site)
    blocks = [block for each in sampled for block in each[["address", "bytes"]].tolist()]
    if not (sizes := dict(blocks[:: len(blocks) // _MOST_BLOCKS + 1])):
        return False
    count = count_pointed_at(recorder.pid, procfs.regions(recorder.pid), sizes, _PATIENCE_SECONDS)
    return count is not None and count < Stopping.STALE_POINTERS_SHARE * len(sizes)
