"""Keeps the number of readings bounded, however long the run."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..model.series import Series

_START_SHARE = 1 / 16  # of the run


def surplus(positions: Iterable[float], most: int, keeps_start: bool = False) -> Iterator[int]:
    """Yield the index of each reading to fold into the next, once one has been appended.

    This keeps the readings evenly spaced or, with `keeps_start`, closer near the start.
    """
    at = list(positions)
    # The count may have stood still, or have begun again by a better measure.
    while len(at) > 1 and at[-2] >= at[-1]:
        yield len(at) - 2
        del at[-2]

    def gap_without(index: int) -> float:
        spacing = min(1, at[index + 1] / at[-1] / _START_SHARE) if keeps_start else 1
        return (at[index + 1] - at[index - 1]) / spacing

    if len(at) > most:
        yield min(range(1, len(at) - 1), key=gap_without)


def surplus_by_age(positions: Sequence[int], most: int, longest_age: int) -> Iterator[int]:
    """The same for a run with no end, whose readings are kept further apart the older they are."""
    yield from (stalled := list(surplus(positions, len(positions))))
    if stalled or len(positions) < 3:
        return
    at = np.array(positions, np.float64)
    if at[-1] - at[1] > longest_age:
        yield 0
    elif len(at) > most:
        yield 1 + int(np.argmin((at[2:] - at[:-2]) / (at[-1] - at[1:-1])))


def thin(series: Series, most: int) -> None:
    for index in surplus(series.at, most):
        for floor in series.floors.values():
            earlier, later = floor[index : index + 2]
            if earlier is not None and later is not None:
                floor[index + 1] = min(earlier, later)
        for column in series.columns():
            del column[index]
