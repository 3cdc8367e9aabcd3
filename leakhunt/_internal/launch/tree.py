"""A process that leakhunt starts, and all that it starts in turn, with the probe in each."""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable, Mapping, Sequence

import psutil

from ..agent.channel import DUMP_SIGNAL
from ..allocators.catalogue import Allocator, verify_takeover
from ..errors import LeakhuntError, UsageError
from ..sources import procfs
from ..sources.probe.process import ProbedProcess
from .interpreter import Interpreter
from .keeper import KEEPER_LOST, Keeper, StrayReaper
from .output import Output
from .preload import preload_environment
from .probed_tree import ProbedTree
from .spool import Spool

GRACE_SECONDS = 10.0  # between SIGTERM and SIGKILL
_POLL_SECONDS = 0.02
# The probe starts before the program does, so it has either done so by now or never will.
_PROBE_SECONDS = 30.0
# Stacks come at once, unless the machine is busy or the scenario has blocked the signal.
_DUMP_SECONDS, _DUMP_POLL_SECONDS = 3.0, 0.2


class Tree(ProbedTree):
    """Use it in a `with`, which ends every process of it.

    An isolated tree has a session of its own, no input, and its output captured. Ctrl-C then
    reaches only leakhunt, which stops the tree in order. Any other tree shares our terminal,
    process group and descriptors, as if it had been run alone.
    """

    def __init__(
        self,
        allocator: Allocator,
        environment: Mapping[str, str],
        is_isolated: bool = True,
        is_probed: bool = True,
    ) -> None:
        self.output = Output()
        self.spool = Spool(0 if is_isolated else GRACE_SECONDS)
        self.outsiders: set[int] = set()  # children of ours that other code will wait for
        self._allocator = allocator
        self._is_isolated = is_isolated
        self._strays = StrayReaper(self.outsiders)
        self._keeper: Keeper | None = None
        self._early_signals: list[int] = []
        self._has_reported_loss = False
        (folder := self.spool.path / secrets.token_hex(16)).mkdir()
        self.spool.lock(folder)
        super().__init__(folder, folder)
        self.mailbox.mkdir()
        if os.geteuid() == 0:
            # Its processes may drop to another user. Only they know the inner folder's name.
            self.spool.path.chmod(0o711)
            self.board_file.chmod(0o644)
            for path in (self.folder, self.mailbox):
                path.chmod(0o777)
        self.environment = preload_environment(allocator, environment, self.folder, is_probed)
        self.environment |= self.spool.mark

    def start(self, command: Sequence[str], logs_output: bool = True) -> None:
        keeper = Keeper(self.spool, logs_output, self._is_isolated, self._note_signal)
        self._keeper = keeper
        self.outsiders.add(keeper.process.pid)
        keeper.start_command(command, self.environment)
        self.pid = keeper.command_pid
        for number in self._early_signals:
            keeper.signal_command(number)
        if pipe := keeper.process.stdout:
            self.output.drain(pipe)

    def await_probe(self) -> ProbedProcess:
        """Return the root, once its probe has loaded and the chosen allocator has taken over."""
        deadline = time.monotonic() + _PROBE_SECONDS
        root = ProbedProcess(self.folder / f"{self.pid}-0")
        root.mailbox = self.mailbox
        while root.tables is None:
            is_last_try = self.has_exited or time.monotonic() > deadline
            root.catch_up()
            if is_last_try and root.tables is None:
                raise self._why_no_probe()
            time.sleep(_POLL_SECONDS / 10)
        verify_takeover(self._allocator, root.journal.servers)
        return root

    def _why_no_probe(self) -> LeakhuntError:
        said = self.output.content().decode(errors="replace").strip()[-300:]
        if self.spool.lacks_room(is_for_tables=True):
            return LeakhuntError(self.spool.trouble)
        if library := self._allocator.library:
            return UsageError(
                f"Python did not start with {library} preloaded. "
                f"Check that it is an allocator built for this machine. {said}".strip()
            )
        return LeakhuntError(
            "The probe did not load. The interpreter must be dynamically linked and not setuid; "
            f"choose another with --python. {said}".strip()
        )

    @property
    def exit_code(self) -> int | None:
        """The root's own. It is negative for a signal."""
        assert self._keeper is not None
        self._keeper.catch_up()
        return self._keeper.exit_code

    @property
    def is_lost(self) -> bool:
        """Whether the keeper has been killed, which an agent's process does not outlive."""
        return self._keeper is not None and self._keeper.is_lost

    @property
    def has_exited(self) -> bool:
        return self.exit_code is not None or self.is_lost

    def print_stacks(self) -> None:
        """Have the agent print each thread's stack into the output."""
        before = shown = self.output.content()
        self.signal_command(DUMP_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        while not self.has_exited and time.monotonic() < deadline:
            time.sleep(_DUMP_POLL_SECONDS)
            earlier, shown = shown, self.output.content()
            if before != shown == earlier:
                return

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_: object) -> None:
        if self._keeper:
            self.end(0)
            self._keeper.close()
        self.spool.remove()

    def _running(self, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        assert self._keeper is not None
        self._strays.reap()
        return self._keeper.running(known)

    def processes(self, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
        """Return those that still run. If the keeper has been killed, raise that, once."""
        running = self._running(known)
        if self.is_lost and not self._has_reported_loss:
            self._has_reported_loss = True
            raise LeakhuntError(KEEPER_LOST)
        return running

    @property
    def zombie_count(self) -> int:
        return self._keeper.zombie_count if self._keeper else 0

    def signal_command(self, number: int) -> None:
        if self._keeper and self._keeper.command_pid:
            self._keeper.signal_command(number)
        else:
            self._early_signals.append(number)

    def _has_left(self, process: psutil.Process) -> bool:
        """Tell whether it is a scenario's daemon that has shed all signs of the tree, to stay."""
        try:
            is_apart = self._is_isolated and os.getsid(process.pid) != self.pid
            is_unmarked = is_apart and self.spool.mark.keys().isdisjoint(process.environ())
        except (OSError, psutil.Error):
            return False
        return is_unmarked and str(self.folder) not in procfs.read_text(f"/proc/{process.pid}/maps")

    def _to_end(self) -> list[psutil.Process]:
        return [each for each in self._running() if not self._has_left(each)]

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while self._to_end() and time.monotonic() < deadline and not until():
            time.sleep(_POLL_SECONDS)

    def _signal_all(self, number: int) -> None:
        for process in self._to_end():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def end(self, grace_seconds: float) -> None:
        if grace_seconds:
            self._signal_all(signal.SIGTERM)
            self.wait(grace_seconds)
        # More than once, since one of them may have been forking.
        for patience_seconds in (0.1, 1, 5):
            self._signal_all(signal.SIGKILL)
            self.wait(patience_seconds)


def try_allocator(allocator: Allocator, interpreter: Interpreter) -> None:
    """Raise now, before any soak has been spent, what a soak under this allocator would raise."""
    with Tree(allocator, {}) as tree:
        tree.start([interpreter.executable, "-I", "-S", "-c", "pass"])
        tree.await_probe()
