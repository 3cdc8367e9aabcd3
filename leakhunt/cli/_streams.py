"""Standard output and error that a reader may walk away from, at no cost to the work."""

import errno
import io
import os
import select
import sys
from typing import Any

# As after `| head`, or once a terminal has hung up.
_READER_HAS_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)


class ForgivingFile(io.FileIO):
    failure: OSError | None = None  # other than that nobody was reading

    def write(self, data: Any) -> int:
        try:
            # A command that shares the descriptor may have made it non-blocking.
            while (written := super().write(data)) is None:
                poller = select.poll()
                poller.register(self, select.POLLOUT)
                poller.poll()
        except OSError as error:
            if error.errno not in _READER_HAS_GONE:
                self.failure = error
            return len(data)
        return written


def _forgive(name: str, descriptor: int, errors: str) -> ForgivingFile:
    before = getattr(sys, name)
    if before is None:  # it was closed, and the next file to be opened would take its number
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    file = ForgivingFile(descriptor, "w", closefd=False)
    stream = io.TextIOWrapper(
        io.BufferedWriter(file), before and before.encoding, errors, line_buffering=True
    )
    setattr(sys, name, stream)
    return file


def forgive_streams() -> ForgivingFile:
    """Returns what is under standard output. An ASCII locale must not cost the result either."""
    output = _forgive("stdout", 1, "replace")
    _forgive("stderr", 2, "backslashreplace")
    return output
