"""How far a soak has come, for its listener."""

from leakhunt._internal.options.soak import SharedOptions


def share_of_length(options: SharedOptions, iterations: int, seconds: float) -> float | None:
    """None where no length was given."""
    if options.iterations:
        return min(1.0, iterations / options.iterations)
    return min(1.0, seconds / options.duration_seconds) if options.duration_seconds else None


def seconds_left(seconds: float, share: float | None) -> float | None:
    return seconds * (1 - share) / share if share and seconds else None
