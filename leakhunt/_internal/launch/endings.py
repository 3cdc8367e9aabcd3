"""Says how a process ended, and whether the OOM killer did it."""

import signal

from ..sources.cgroup import oom_kills

# A process gets these for what it did itself. Any other was sent to it, perhaps with good reason.
FAULT_SIGNALS = (
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL),
    *(signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS),
)
BY_OOM_KILLER = "by the OOM killer"
_OUTPUT_LINES_SHOWN = 25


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


def last_words(output: bytes, hidden_paths: list[str]) -> str:
    """Return the end of a workload's output, or the whole dump of its stacks if that is last."""
    lines = [
        line
        for line in output.decode(errors="replace").splitlines()
        if not any(path in line for path in hidden_paths)
    ]
    first = max(0, len(lines) - _OUTPUT_LINES_SHOWN)
    # A dump begins with the innermost frame, which is the one that matters.
    heads = [at for at, line in enumerate(lines) if line.endswith("(most recent call first):")]
    if heads and 0 < first - heads[-1] < 4 * _OUTPUT_LINES_SHOWN:
        first = heads[-1]
    return "\n".join(lines[first:])
