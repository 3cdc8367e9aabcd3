"""A live service's tree of processes, which leakhunt follows and never signals."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from ...errors import UsageError
from ...sources import procfs
from ...sources.outside.access import status_of
from ...sources.probe.layout import Counter
from ...sources.probe.process import ProbedProcess
from ..probed_tree import ProbedTree
from .entry import INJECTED_NAME, Entrance, has_active_probe
from .spools import ForeignFolder, pids_that_map

# A younger child is most likely a brief helper, or about to run another program.
_LEAST_AGE_SECONDS = 2.0
_MOST_TRIES = 2
_LEAVING_SECONDS = 5.0
_POLL_SECONDS = 0.005


def _is_running(process: psutil.Process) -> bool:
    return process.is_running() and procfs.is_alive(process.pid)


def _inner_pid(pid: int) -> int:
    """Return a process's pid as it sees it."""
    return int(status_of(pid).get("NSpid", str(pid)).split()[-1])


class LiveTree(ProbedTree):
    is_live_service = True

    def __init__(self, pid: int, spool: ForeignFolder, is_monitored: bool) -> None:
        super().__init__(spool.outer, spool.inner)
        self.pid = pid
        self.spool = spool
        self._known_processes = [psutil.Process(pid)]
        self._has_own_pids = _inner_pid(pid) != pid
        self._root = Path("/")
        self._root_descriptor = os.open(f"/proc/{pid}/root", os.O_DIRECTORY)
        if not os.path.samestat(
            os.fstat(self._root_descriptor), os.stat("/")
        ) or not _shares_mounts(pid):
            # addr2line must find the files too, so the path goes through this process.
            self._root = Path(f"/proc/{os.getpid()}/fd/{self._root_descriptor}")
        self.board_file.chmod(0o644)
        self.set_policy(
            has_watcher=1,
            counter=Counter.CLOCK,
            labels_routes=1,
            follows_children=1,
            spares_service=1,
            is_monitored=is_monitored,
        )
        self.beat()

    def close(self) -> None:
        os.close(self._root_descriptor)

    def beat(self) -> None:
        """Tell the probe that there is a judge."""
        self.board["supervisor_seen_ns"] = time.monotonic_ns()

    def processes(self, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Return those that still run. A worker stays known after its parent has ended."""
        if known and all(map(_is_running, known)):
            return list(known)
        found = dict.fromkeys(filter(_is_running, self._known_processes))
        found = found or dict.fromkeys(self._daemons())
        descendants: set[psutil.Process] = set()
        for process in list(found):
            if process not in descendants:
                with contextlib.suppress(psutil.Error):
                    descendants.update(children := process.children(recursive=True))
                    found |= dict.fromkeys(filter(_is_running, children))
        # As process 1 of a container, a service adopts its own judge.
        self._known_processes = [each for each in found if each.pid != os.getpid()]
        return list(self._known_processes)

    def _daemons(self) -> Iterator[psutil.Process]:
        """Yield those that left their parent before they were seen. They still map the board."""
        for pid in pids_that_map(self.spool.inner) - {os.getpid()}:
            with contextlib.suppress(psutil.Error):
                yield psutil.Process(pid)

    def _process_at(self, stem: Path) -> ProbedProcess:
        process = ProbedProcess(stem, self._root)
        if self._has_own_pids:
            outer_pids = {_inner_pid(each.pid): each.pid for each in self.processes()}
            process.pid = outer_pids.get(process.pid, 0)  # which is no process, so it has ended
        elif all(each.pid != process.pid for each in self._known_processes):
            with contextlib.suppress(psutil.Error):  # a daemon has left its parent
                self._known_processes.append(psutil.Process(process.pid))
        return process


def _shares_mounts(pid: int) -> bool:
    return os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")


class Attachments:
    """Enters a tree's processes, and lets go of them. Those that they fork need no entering."""

    def __init__(
        self, tree: LiveTree, cleanup: contextlib.ExitStack, is_called_off: Callable[[], bool]
    ) -> None:
        self.refusals: dict[psutil.Process, str] = {}
        self._tree = tree
        self._is_called_off = is_called_off
        self._tries: dict[psutil.Process, int] = {}
        self._first_seen: dict[psutil.Process, float] = {}
        code = ForeignFolder.make(tree.pid, holds_code=True)
        cleanup.callback(code.close)
        cleanup.callback(code.remove)
        for folder in (code, tree.spool):
            folder.remove_if_killed()
        code.lock()
        self._library = code.add_probe()
        tree.spool.add_agent()
        cleanup.callback(self.let_go)

    def enter(self, entrance: Entrance) -> None:
        inner = self._tree.spool.inner
        if not all(
            os.path.exists(f"/proc/{entrance.pid}/root{it}") for it in (inner, self._library)
        ):
            raise UsageError(
                f"Process {entrance.pid} has a file system of its own. Attach to it by its own pid."
            )
        entrance.enter(self._library, inner, self._is_called_off)

    def enter_others(self, running: list[psutil.Process], has_just_begun: bool = False) -> None:
        """Enter those that have no probe, such as a worker that has run another program."""
        now = time.monotonic()
        outside = [each for each in running if not has_active_probe(each.pid)]
        self._first_seen = {each: self._first_seen.get(each, now) for each in outside}
        self._tries = {each: self._tries.get(each, 0) for each in running}
        self.refusals = {it: text for it, text in self.refusals.items() if it in outside}
        for process in outside:
            is_due = has_just_begun or now - self._first_seen[process] >= _LEAST_AGE_SECONDS
            if not is_due or process in self.refusals or self._is_called_off():
                continue
            self._first_seen[process] = time.monotonic()
            # One that has run another program has lost the library, and starts afresh.
            has_library = INJECTED_NAME in procfs.read_text(f"/proc/{process.pid}/maps")
            self._tries[process] = 1 + has_library * self._tries[process]
            try:
                if self._tries[process] > _MOST_TRIES:
                    raise UsageError(
                        f"The probe would not stay in process {process.pid}. Check that "
                        f"{self._tree.spool.inner.parents[1]} has 19 MiB free for each process."
                    )
                with contextlib.closing(Entrance(process.pid)) as entrance:
                    self.enter(entrance)
            except UsageError as error:
                # After Ctrl-C the error blames the process, since the wait for it was cut short.
                skipped = f"Process {process.pid} was not entered, since leakhunt was interrupted."
                self.refusals[process] = skipped if self._is_called_off() else str(error)

    def let_go(self) -> list[int]:
        """Return the pids of any that have not yet taken their hooks out."""
        self._tree.spool.unlock()
        deadline, left = time.monotonic() + _LEAVING_SECONDS, self._tree.processes()
        left = [each for each in left if each not in self.refusals]
        while (left := [it for it in left if has_active_probe(it.pid)]) and (
            time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)
        return [each.pid for each in left]
