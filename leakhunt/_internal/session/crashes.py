"""Says what ended a process, and keeps track of those that ended with no final checkpoint."""

import collections
import signal
from dataclasses import dataclass

from ..model.axis import counts_for_itself
from ..model.launch import Crash
from ..model.recording import Recording
from ..sources.cgroup import oom_kills

# A parent may be slow to wait for its child, and only then is the signal known.
_MOST_AWAITED = 256
# A process gets these for what it did itself. Any other was sent to it, perhaps with good reason.
FAULT_SIGNALS = (
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL),
    *(signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS),
)
BY_OOM_KILLER = "by the OOM killer"


class SignalExplainer:
    """Explains fatal signals. Make it before the processes start, and ask it once about each."""

    def __init__(self) -> None:
        self._explained_kills = oom_kills()

    def cause_of(self, number: int) -> str:
        """Return the words that follow "it was ended"."""
        plainly = f"by a signal ({signal.strsignal(number) or number})"
        if number != signal.SIGKILL:
            return plainly
        kills = oom_kills()
        if kills is None or self._explained_kills is None:
            return f"{plainly}, perhaps {BY_OOM_KILLER}"
        if kills <= self._explained_kills:
            return plainly
        self._explained_kills += 1
        return BY_OOM_KILLER


@dataclass(frozen=True)
class _Gone:
    recording: Recording
    was_serving: bool


class CrashLog:
    def __init__(self) -> None:
        self._explainer = SignalExplainer()
        self._awaited: dict[int, _Gone] = {}
        self._vanished: collections.Counter[str] = collections.Counter()
        self._crashes: collections.Counter[tuple[str, str]] = collections.Counter()
        self._crashes_at_work: set[tuple[str, str]] = set()

    def add(self, recording: Recording, is_python: bool) -> None:
        # Python always takes a final checkpoint unless a signal kills it.
        was_serving = is_python and recording.counted_by == "own-requests"
        self._vanished[recording.name] += was_serving
        self._awaited[recording.pid] = _Gone(recording, was_serving)
        if len(self._awaited) > _MOST_AWAITED:
            del self._awaited[next(iter(self._awaited))]

    def explain(self, signals: dict[int, int]) -> None:
        """Match `signals`, which is by pid, to the processes that are gone, and remove those."""
        for pid in signals.keys() & self._awaited.keys():
            gone, number = self._awaited.pop(pid), signals.pop(pid)
            recording, cause = gone.recording, self._explainer.cause_of(number)
            recording.stop_reason = f"it was ended {cause}"
            if number in FAULT_SIGNALS or cause == BY_OOM_KILLER:
                recording.status = "crashed"
                self._vanished[recording.name] -= gone.was_serving
                self._crashes[recording.name, cause] += 1
                if counts_for_itself(recording.counted_by):
                    self._crashes_at_work.add((recording.name, cause))

    def _sentence(self, name: str, cause: str) -> str:
        count = self._crashes[name, cause]
        return f"{count:,} of {name} {'was' if count == 1 else 'were'} ended {cause}"

    def crashes(self) -> list[Crash]:
        at_work = self._crashes_at_work
        return [Crash(key[0], self._sentence(*key), key in at_work) for key in self._crashes]

    def notes(self) -> list[str]:
        return [f"{self._sentence(*key)}." for key in self._crashes] + [
            f"{count:,} of {name} vanished while at work: a crash, a kill, or the OOM killer."
            for name, count in (+self._vanished).items()
        ]
