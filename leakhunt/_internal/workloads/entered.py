"""A running process and its workers, which have the probe for a while and are then let go."""

import contextlib
import time
from collections.abc import Callable

from ..errors import UsageError
from ..launch.live.entry import Entrance, has_active_probe
from ..launch.signals import Interruption
from ..model.recording import Recording
from ..pacing import pause_between_polls
from ..session.listener import Progress
from ..session.process import Member
from ..session.registry import ProcessRegistry
from ..store.folder import SavePace
from .live import LiveWorkload

_POLL_SECONDS = 0.05
_STARTING_POLL_SECONDS = 0.005
# The probe needs the GIL once, which a long native call may hold.
_STARTING_SECONDS = 60.0
_THREAD_START_SECONDS = 2.0


class EnteredWorkload(LiveWorkload):
    def __init__(self, entrance: Entrance, keeps_private: bool, say: Callable[[str], None]) -> None:
        super().__init__(entrance.pid, keeps_private)
        self.pace = SavePace()
        self._entrance = entrance
        self._say = say

    def start(self, cleanup: contextlib.ExitStack, interruption: Interruption) -> None:
        self._enter(cleanup, interruption, self._entrance, is_monitored=False)
        self._registry = ProcessRegistry(
            self._tree, self.launch, None, self._facts, self._questioner
        )
        self._await_root()
        self._began = time.monotonic()
        self._say(
            f"The probe is in process {self.launch.pid}. Ctrl-C ends the measurement sooner, with "
            "a report. The process goes on, and the hooks are taken out even if leakhunt is killed."
        )

    @property
    def members(self) -> list[Member]:
        return self._registry.members

    def _await_root(self) -> None:
        pid, began = self.launch.pid, time.monotonic()
        while not self._interruption.count:
            self._registry.follow()
            if roots := [each for each in self._registry.members if each.process.pid == pid]:
                self.launch.allocator = roots[0].recording.allocator
                return
            seconds = time.monotonic() - began
            if seconds > (_STARTING_SECONDS if has_active_probe(pid) else _THREAD_START_SECONDS):
                raise UsageError(
                    f"The probe did not start in process {pid}. It may have ended, be unable to "
                    "start a thread or open a file, or be stuck while it holds Python's GIL. "
                    "Without --probe, `leakhunt attach` watches it from outside."
                )
            time.sleep(_STARTING_POLL_SECONDS)

    def poll(self) -> Progress:
        registry, launch = self._registry, self.launch
        registry.follow()
        self._enter_others(registry.running)
        pss_of = self._read_memory(registry.established)
        for member in registry.members:
            self._privacy.notice_command(member.recording.command, member.process.pid)
            member.recording.pss = pss_of.get(member.process.pid, member.recording.pss)
        if not registry.running:
            launch.end("completed", "the process ended")
        heaps = [each.tables.heap_bytes() for each in registry.members]
        seconds = time.monotonic() - self._began
        return Progress(
            activity="soaking",
            seconds=seconds,
            pause_seconds=pause_between_polls(_POLL_SECONDS, seconds),
            memory_bytes=launch.readings[-1].pss if launch.readings else 0,
            native_bytes=max(0, sum(native for native, _ in heaps)),
            python_bytes=max(0, sum(python for _, python in heaps)),
        )

    def stop(self) -> None:
        self._registry.measure(is_stalled=False)

    def inspect(self, announce: Callable[[], None]) -> None:
        self._questioner.announce = announce
        self._registry.inspect(lambda _: None)

    def release(self) -> None:
        assert self._attachments is not None
        self._registry.release()
        for pid in self._attachments.let_go():
            self.launch.notes.append(
                f"The hooks are still in process {pid}, which is stopped or is holding Python's "
                "GIL. They come out by themselves as soon as it goes on."
            )

    def recordings(self) -> list[Recording]:
        recordings = [*self._registry.recordings(), *self._unmeasured()]
        if not any(each.role == "root" for each in recordings):
            recordings.append(self._placeholder())
        return self._privacy.recordings(recordings)
