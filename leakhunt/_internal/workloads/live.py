"""What `attach --probe` and `monitor` share: a service with the probe in it, which is not ours."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

import psutil
from msgspec.structs import replace

from ..errors import UsageError
from ..launch.live.entry import Entrance
from ..launch.live.spools import ForeignFolder
from ..launch.live.tree import Attachments, LiveTree
from ..launch.signals import Interruption
from ..model.launch import Launch
from ..model.names import printable
from ..model.recording import CodePlaces, Recording, Run
from ..pacing import Pace
from ..paths import PACKAGE
from ..privacy.commands import process_name
from ..privacy.stored import Privacy, surroundings_of
from ..session.limits import find_room_bytes
from ..session.registry import Questioner
from ..session.tree_memory import TreeMemory
from ..sources.cgroup import memory_limit_bytes

_ENTRY_PACE = (0.5, 50, 1000)  # looking for processes with no probe reads each one's threads
_MOST_REFUSALS_SHOWN = 8


def _command_of(pid: int) -> list[str]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).cmdline() or ["?"]
    return ["?"]


class LiveWorkload:
    def __init__(self, pid: int, keeps_private: bool, command: Sequence[str] = ()) -> None:
        """Give `command` if the process is only about to run it."""
        self._privacy = privacy = Privacy(keeps_private, {})
        with contextlib.suppress(psutil.Error):
            privacy.notice_inherited(psutil.Process(pid).environ())
        program = command[0] if command else surroundings_of(pid).executable
        command = command or _command_of(pid)
        self.command = privacy.command(command, pid)
        self.name = printable(process_name(command, program))
        self.launch = Launch(allocator="system", pid=pid, mode="command")
        self._limit_bytes = memory_limit_bytes(pid)
        self._questioner = Questioner(self._room_bytes, lambda: self._interruption.count > 1)
        self._attachments: Attachments | None = None
        self._entry_pace = Pace(*_ENTRY_PACE)

    def _follow(
        self, cleanup: contextlib.ExitStack, spool: ForeignFolder, is_monitored: bool
    ) -> None:
        self._tree = tree = LiveTree(self.launch.pid, spool, is_monitored)
        cleanup.callback(tree.close)
        self._memory = TreeMemory(self.launch, tree.inner_folder, tree.pid)
        self._facts = Recording(
            allocator="system",
            pid=tree.pid,
            mode="command",
            counted_by="clock",
            is_live_service=True,
            keeps_private=self._privacy.keeps_private,
            memory_limit=self._limit_bytes,
            code=CodePlaces(foreign_folders=[printable(f"{PACKAGE}/"), f"{tree.inner_folder}/"]),
        )

    def _enter(
        self,
        cleanup: contextlib.ExitStack,
        interruption: Interruption,
        entrance: Entrance,
        is_monitored: bool,
    ) -> None:
        """Load the probe into the process and its workers. `cleanup` takes the hooks out."""
        self._interruption = interruption
        spool = ForeignFolder.make(entrance.pid)
        cleanup.callback(spool.close)
        cleanup.callback(spool.remove)
        spool.lock()
        self._follow(cleanup, spool, is_monitored)
        self._attachments = attachments = Attachments(
            self._tree, cleanup, lambda: bool(interruption.count)
        )
        # Listed first, since those that the root forks from now on are born with the probe.
        others = [each for each in self._tree.processes() if each.pid != entrance.pid]
        try:
            attachments.enter(entrance)
        except UsageError:
            if interruption.count:
                raise KeyboardInterrupt from None
            raise
        attachments.enter_others(others, has_just_begun=True)

    def _enter_others(self, running: list[psutil.Process]) -> None:
        if self._attachments and self._entry_pace.is_due:
            with self._entry_pace.working():
                self._attachments.enter_others(running)

    def _unmeasured(self, others: Mapping[psutil.Process, str] | None = None) -> list[Recording]:
        """Return a recording for each process that has no probe, so that none of them is passed.

        `others` gives a remedy for any but those that could not be entered.
        """
        refusals = {**(others or {}), **(self._attachments.refusals if self._attachments else {})}
        left_out = len(refusals) - _MOST_REFUSALS_SHOWN
        notes = [f"Another {left_out} processes have no probe either, and are not listed."]
        return [
            replace(
                self._facts,
                pid=process.pid,
                name=printable(os.path.basename(surroundings_of(process.pid).executable or "?")),
                role="unprobed",
                is_unseen=True,
                unseen_remedy=text,
                notes=notes * (left_out > 0),
            )
            for process, text in list(refusals.items())[:_MOST_REFUSALS_SHOWN]
        ]

    def _placeholder(self) -> Recording:
        return replace(self._facts, name=self.name, role="placeholder")

    def _read_memory(self, running: list[psutil.Process]) -> dict[int, int]:
        """Return each process's PSS, if a reading was due."""
        self._memory.processes = running
        return self._memory.read([it.pid for it in running], 0) if self._memory.pace.is_due else {}

    def _room_bytes(self, pid: int) -> int:
        return find_room_bytes(pid, self._limit_bytes, lambda files: self._memory.measure(files, 0))

    # A live service is never paused, or sent requests.

    def resume(self) -> bool:
        return False

    def find_triggers(self, save: Callable[[], Run], announce: Callable[[], None]) -> None:
        pass

    def seem_lost(self, pid: int, sites: list[int]) -> bool:
        return False

    def logs(self, root_folder: str) -> dict[str, bytes]:
        return {}
