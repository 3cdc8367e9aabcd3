"""Reads the Python stacks of a process from outside, which works even if its GIL is held."""

import subprocess

from leakhunt._internal.sources.outside.py_spy import find_py_spy

_PATIENCE_SECONDS = 10
_MOST_LINES = 60
_MISSING = "To see where it was, install py-spy: pip install 'leakhunt-profiler[attach]'."


def dump_python_stacks(pid: int) -> str:
    """Or else why they cannot be had."""
    if not (program := find_py_spy()):
        return _MISSING
    try:
        done = subprocess.run(
            [program, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        complaint = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
        return f"py-spy could not read its stack: {complaint}"
    # What comes before the threads is the command line, which may hold secrets.
    threads = done.stdout.partition("\n\nThread ")[2]
    return "\n".join(f"Thread {threads}".splitlines()[:_MOST_LINES])
