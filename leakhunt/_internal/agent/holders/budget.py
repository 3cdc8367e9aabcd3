"""Bounds the memory and the time that a search for holders takes."""

import contextlib
import gc
import resource
from collections.abc import Callable, Iterator

from ..messages import Cost, Shortfall
from ..unpatched import real

PAGE_BYTES = resource.getpagesize()
# The search promises to add under 64 MiB. The rest is for its request, and for one last step.
MOST_BYTES = 52 << 20
# The supervisor waits for 90 seconds.
MOST_SECONDS = 70
# /proc is read again after this many page faults of the search's own, or after this long.
_FAULTS_BETWEEN_READINGS = (512 << 10) // PAGE_BYTES
# In a live service, the search gives the GIL back after each slice.
_SLICE_NS, _REST_SECONDS = 1_000_000, 0.001
_NS_BETWEEN_READINGS = 100_000_000
# Reading smaps takes time in proportion to the process, so it is skipped if less is shared.
_NOTABLE_SHARED_BYTES = 2 << 20


@contextlib.contextmanager
def collector_paused() -> Iterator[bool]:
    """Pause the garbage collector, and yield whether it was on."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield was_enabled
    finally:
        if was_enabled:
            gc.enable()


def collect_young_if_due() -> None:
    """Do what the collector would have done by now, short of going through the whole heap."""
    counts, thresholds = gc.get_count(), gc.get_threshold()
    if 0 < thresholds[0] < counts[0]:
        gc.collect(1 if counts[1] > thresholds[1] else 0)


class OutOfBudgetError(Exception):
    """The search must stop. `Budget.stopped_by` says why."""


def _read_sizes(path: str) -> dict[bytes, int]:
    try:
        with real.open(path, "rb") as file:
            rows = [line.split() for line in file.read().splitlines()]
    except OSError:
        return {}
    return {row[0][:-1]: int(row[1]) * 1024 for row in rows if row[2:] == [b"kB"]}


def _anonymous_bytes() -> int:
    status = _read_sizes("/proc/self/status")
    return status.get(b"RssAnon", status.get(b"VmRSS", 0))


def _shared_bytes() -> int:
    """Return the most anonymous memory that this process can be sharing since a fork."""
    sizes = _read_sizes("/proc/self/smaps_rollup")
    shared_bytes = sizes.get(b"Shared_Dirty", 0) + sizes.get(b"Shared_Clean", 0)
    # A page that is shared counts for half of itself in PSS, or less.
    anonymous_bytes = sizes.get(b"Anonymous", 0)
    return min(shared_bytes, 2 * (anonymous_bytes - sizes.get(b"Pss_Anon", 0)))


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt


class Budget:
    """Holds the search to two bounds. Use it only on the thread that made it.

    The process may grow by `room_bytes`, whatever the cause, before it nears a memory limit. Of
    that growth, the search's own part may be `MOST_BYTES`. A page that was shared with another
    process, and is copied because it was written to, counts as growth.
    """

    def __init__(
        self,
        room_bytes: int,
        is_called_off: Callable[[], bool] = bool,
        spares_service: bool = False,
    ) -> None:
        self.spares_service = spares_service
        self._slice_began_ns = real.monotonic_ns()
        self.most_bytes = min(MOST_BYTES, room_bytes)
        self._shared_bytes = _shared_bytes()
        self.stopped_by: Shortfall | None = None  # the first cause
        self.other_threads_bytes = 0  # what the search has made other threads allocate
        self._room_bytes = room_bytes
        self._is_called_off = is_called_off
        self._began_ns = self._read_at_ns = real.monotonic_ns()
        self._first_faults = self._faults_at_reading = page_faults()
        self._first_private_bytes = self._private_bytes()
        self._grown_bytes = self.used_bytes = self._peak_bytes = 0
        self._collects = False

    @contextlib.contextmanager
    def collecting_at_checks(self) -> Iterator[None]:
        """Pause the collector during a walk, and have `check` collect young objects instead.

        The program's other threads go on making garbage, which would otherwise pile up.
        """
        with collector_paused() as was_enabled:
            self._collects = was_enabled
            try:
                yield
            finally:
                self._collects = False

    def _private_bytes(self) -> int:
        if self._shared_bytes < _NOTABLE_SHARED_BYTES:
            return _anonymous_bytes()
        return _read_sizes("/proc/self/smaps_rollup").get(b"Private_Dirty", 0)

    def _read(self) -> None:
        self._faults_at_reading = page_faults()
        self._grown_bytes = max(0, self._private_bytes() - self._first_private_bytes)
        # The program's own threads may be growing too. Their page faults are not this thread's.
        faulted_bytes = (self._faults_at_reading - self._first_faults) * PAGE_BYTES
        self.used_bytes = min(self._grown_bytes, faulted_bytes + self.other_threads_bytes)
        self._peak_bytes = max(self._peak_bytes, self.used_bytes)
        if self._is_called_off():
            self._room_bytes = 0
        self._read_at_ns = real.monotonic_ns()

    @property
    def seconds(self) -> float:
        return float(real.monotonic_ns() - self._began_ns) / 1e9

    @property
    def is_much_shared(self) -> bool:
        """Say whether copying every shared page would take much of the budget."""
        return self._shared_bytes > self.most_bytes / 3

    @property
    def left_bytes(self) -> int:
        return min(MOST_BYTES - self.used_bytes, self._room_bytes - self._grown_bytes)

    def refresh(self) -> None:
        """Bring the figures up to date. This is cheap enough to call at every step."""
        if (
            page_faults() - self._faults_at_reading > _FAULTS_BETWEEN_READINGS
            or real.monotonic_ns() - self._read_at_ns > _NS_BETWEEN_READINGS
        ):
            self._read()

    def note_shortfall(self, cause: Shortfall | None = None) -> None:
        """Record that something was left undone. The default cause is the tighter memory bound."""
        has_room = self._room_bytes - self._grown_bytes >= MOST_BYTES - self.used_bytes
        self.stopped_by = self.stopped_by or cause or ("memory" if has_room else "room")

    def check(self, share: float = 1.0) -> None:
        """Raise if this share of the memory or of the time is spent."""
        if self._collects:
            collect_young_if_due()
        if self.spares_service and real.monotonic_ns() - self._slice_began_ns > _SLICE_NS:
            real.sleep(_REST_SECONDS)
            self._slice_began_ns = real.monotonic_ns()
        self.refresh()
        if self.left_bytes <= (1 - share) * self.most_bytes:
            self.note_shortfall()
            raise OutOfBudgetError
        if self.seconds > share * MOST_SECONDS:
            self.note_shortfall("time")
            raise OutOfBudgetError

    def check_room_for(self, needed_bytes: int) -> None:
        """Raise unless the program itself can take this much more, and stay under its limit."""
        if self._grown_bytes + needed_bytes > self._room_bytes:
            self.note_shortfall("room")
            raise OutOfBudgetError

    def cost(self) -> Cost:
        self._read()
        return Cost(self._peak_bytes, round(self.seconds, 3), self.stopped_by)
