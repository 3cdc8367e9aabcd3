"""The errors that end a command with a message, and the exit statuses."""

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
