"""Works out how much a workload may grow while it is searched for holders."""

from collections.abc import Callable

from leakhunt.capture import _procfs
from leakhunt.capture._cgroup import memory_limit_bytes, read_cgroup
from leakhunt.capture._memory_guard import default_ceiling_bytes
from leakhunt.record._units import MIB

# A search looks at its memory between steps, and this covers the last step and its request.
MARGIN_BYTES = 4 * MIB
# With less, loading the search's own code would leave it nothing to work with.
LEAST_ROOM_BYTES = 8 * MIB
# Other processes draw on a cgroup and on the machine too, and running out there means a kill.
_COMMON_SHARE = 0.5


def _available_bytes() -> int | None:
    for line in _procfs.read_text("/proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return None


def find_room_bytes(pid: int, limit_bytes: int | None, measure: Callable[[bool], int]) -> int:
    """Return the least room under the workload's limit, its cgroup's and the machine's.

    `limit_bytes` is the recording's, which is the machine's or the cgroup's unless the user gave
    one. `measure` gives the workload's size, and is told whether the pages of files count.
    """
    if limit_bytes and limit_bytes != memory_limit_bytes():
        rooms: list[float] = [limit_bytes - measure(True)]
    else:
        used_bytes = measure(False)
        rooms = [default_ceiling_bytes(used_bytes) - used_bytes]
    # The kernel takes the page cache back before it kills anything.
    if (cgroup := read_cgroup(pid=pid)) and cgroup.limit:
        rooms.append(_COMMON_SHARE * (cgroup.limit - cgroup.charge + cgroup.page_cache))
    if (available_bytes := _available_bytes()) is not None:
        rooms.append(_COMMON_SHARE * available_bytes)
    return int(max(0, min(*rooms, 1 << 50) - MARGIN_BYTES))
