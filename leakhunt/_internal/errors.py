"""The errors that end a command with a message, and the exit statuses."""

import contextlib
from collections.abc import Iterator
from enum import IntEnum


class ExitStatus(IntEnum):
    DONE = 0
    FAILED_GATE = 1
    USAGE = 2
    WORKLOAD_FAILED = 3
    INCONCLUSIVE = 4
    INTERNAL = 5
    INTERRUPTED = 130


class LeakhuntError(Exception):
    """leakhunt could not do its job. The message gives the cause and the remedy."""

    exit_status = ExitStatus.INTERNAL


class UsageError(LeakhuntError):
    """The input is wrong, or something that was asked for is not installed."""

    exit_status = ExitStatus.USAGE


class ScenarioRefusedError(UsageError):
    """The target found the scenario or its parameters wrong. The scenario may have worded this."""


@contextlib.contextmanager
def refusing_os_errors(problem: str, remedy: str) -> Iterator[None]:
    """Turn an OSError into a UsageError, with the system's reason between the two texts."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{problem}: {error.strerror}. {remedy}") from error
