"""Describes the runtimes whose collected heaps the probe cannot read, such as V8.

Kept objects cannot be told from garbage in such a heap, so its process is never cleared, and what
the runtime allocates is never blamed. What the rest of the process leaks is still found.
"""

import re
from dataclasses import dataclass

import numpy as np

from ..judge.memory import split_rss
from ..judge.runtime import OwnMemory, Runtime
from ..judge.shapes.series import SiteSeries, Suspect
from ..judge.shapes.trend import Floats, floats
from ..judge.thresholds import Span
from ..model.recording import PLUMBING_LIBRARIES, Frame, Recording, Site
from ..model.result import RunResult
from ..model.units import MIB, format_size

_NOTABLE_GAIN_BYTES = MIB
# Some builds of a runtime link these in, and others load them. Either way their caller decides.
_HELPER_LIBRARIES = (
    *PLUMBING_LIBRARIES,
    *("libabsl", "libbrotli", "libcares", "libcrypto", "libicu", "libnghttp", "libssl"),
    *("libuv.", "libz.", "libzstd"),
)


def _matching(recording: Recording, pattern: str) -> set[int]:
    search = re.compile(pattern).search
    frames = enumerate(recording.frames)
    return {at for at, each in frames if each.library and search(f"{each.library} {each.function}")}


def _allocating_frame(frames: list[Frame], site: Site) -> int | None:
    inward = reversed(site.stack)
    return next(
        (at for at in inward if not (frames[at].library or "").startswith(_HELPER_LIBRARIES)), None
    )


def _gain_since(recording: Recording, levels: Floats, share: float) -> float:
    at = floats(recording.history.iteration)
    return float(levels[-1] - np.interp(share * at[-1], at, levels))


def _drop_unplaced_mappings(_: Recording, suspects: list[Suspect], __: list[str]) -> list[Suspect]:
    """Every mapping has a stack, so those that only the counters show are the runtime's."""
    return [each for each in suspects if each.sites or each.kind != "mmap"]


@dataclass(frozen=True)
class _UnreadHeap:
    """Its patterns are searched for in "LIBRARY FUNCTION" of each native frame."""

    name: str
    objects: str
    sign: str  # a frame that proves that the runtime is there
    remedy: str
    also_own: str = ""  # further frames that are the runtime's, once it is known to be there

    def _own_sites(self, recording: Recording) -> list[Site]:
        own = _matching(recording, "|".join(filter(None, (self.sign, self.also_own))))
        return [
            site
            for site in recording.sites
            if site.kind in ("native", "mmap") and _allocating_frame(recording.frames, site) in own
        ]

    def _is_in(self, recording: Recording) -> bool:
        if not _matching(recording, self.sign):
            return False
        if not recording.python_version or not (at := recording.history.iteration):
            return True
        # A Python program may embed one for a job at start-up, and leave it idle.
        return any(
            site.stage not in (None, "setup")
            or max(site.levels.high_iteration, default=0) > Span.START_UP_SHARE * at[-1]
            or max(site.survivors.iteration, default=0) > Span.START_UP_SHARE * at[-1]
            for site in self._own_sites(recording)
        )

    def _own_memory(self, recording: Recording) -> OwnMemory:
        return OwnMemory(
            sites=frozenset(site.id for site in self._own_sites(recording)),
            mapped=floats(recording.history.mappings_resident),
            # Its garbage comes and goes between checkpoints, and could explain any slack.
            slack_bytes=max(recording.history.rss),
        )

    def _growth_sentences(self, recording: Recording) -> list[str]:
        history = recording.history
        parts = split_rss(history)
        # Pages that it commits inside a reservation are unexplained. So may be what passes for
        # slack, if the allocator has no figure of its own.
        pages = parts["mappings"] + parts["unexplained"]
        pages += parts["allocator_slack"] * (floats(history.allocator_held) < 0)
        blocks = [site for site in self._own_sites(recording) if site.kind == "native"]
        areas = {
            "mappings": pages,
            "blocks from malloc": SiteSeries(blocks, len(history.iteration)).levels[0],
        }
        return [
            f"{self.name}'s {area} grew by {format_size(gain)} after start-up, garbage included, "
            f"and by {format_size(max(0, _gain_since(recording, levels, 0.5)))} in the second half."
            for area, levels in areas.items()
            if (gain := _gain_since(recording, levels, Span.START_UP_SHARE)) >= _NOTABLE_GAIN_BYTES
        ]

    def _describe(self, recording: Recording, run: RunResult) -> None:
        """Give the growth of RSS outside the heaps as a note, since no longer run can settle it."""
        if len(recording.history.iteration) < Span.LEAST_CHECKPOINTS:
            return
        was_undecided = bool(run.undecided)
        for growths in (run.undecided, run.levelled):
            growths[:] = [each for each in growths if each.sites or each.kind != "mmap"]
        if was_undecided and not run.undecided:
            run.settle_iterations = None
        run.notes += self._growth_sentences(recording)

    def runtime(self) -> Runtime:
        cause = f"{self.name}'s heap cannot be read, so a leak of {self.objects} would not show."
        return Runtime(
            is_in=self._is_in,
            unread_heap=lambda _: (cause, self.remedy),
            own_memory=self._own_memory,
            review=_drop_unplaced_mappings,
            describe=self._describe,
        )


_HEAPS = (
    _UnreadHeap(
        "V8",
        "JavaScript objects or Buffers",
        sign=r"^lib(node|v8)\.so|\bv8::(internal|base)::",
        also_own=r"^(node|nodejs|libmini_racer\.so) ",
        remedy="Take a heap snapshot before and after some load, and compare them in Chrome's "
        "DevTools. Under --heapsnapshot-signal=SIGUSR2, node writes one at each such signal.",
    ),
    _UnreadHeap(
        ".NET",
        "managed objects",
        sign=r"^libcoreclr\.so",
        also_own=r"^libclr(jit|gc)",
        remedy="Run `dotnet-gcdump collect` before and after some load, and compare the dumps.",
    ),
    _UnreadHeap(
        "Go",
        "Go objects",
        sign=r" (x_cgo_mmap|_cgo_try_pthread_create)$",
        remedy="Take a heap profile before and after some load, and compare them with "
        "`go tool pprof -diff_base`.",
    ),
    _UnreadHeap(
        "Ruby",
        "Ruby objects",
        sign=r"^libruby| (ruby_xmalloc|rb_gc_impl_)",
        also_own=r"^ruby[\d.]* ",
        remedy="Log GC.stat(:heap_live_slots) after GC.start, or compare ObjectSpace.dump_all "
        "before and after some load.",
    ),
    _UnreadHeap(
        "BEAM",
        "Erlang terms",
        sign=r"^beam\.smp ",
        remedy="Compare erlang:memory() before and after some load.",
    ),
    _UnreadHeap(
        "LuaJIT",
        "Lua objects",
        sign=r"^(lib)?luajit",
        remedy='Log collectgarbage("count") after collectgarbage(), before and after some load.',
    ),
)
RUNTIMES = tuple(each.runtime() for each in _HEAPS)
