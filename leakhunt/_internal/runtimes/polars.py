"""Advises on frames of polars that are kept."""

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime

_REMEDIES = (
    Remedy(
        cause="frames of polars that are kept",
        kinds=("python",),
        pool="^polars$",
        advice="Each frame keeps its columns, and one from head() or slice() keeps all of its "
        "parent's. Drop them when you no longer need them, or keep only the values, with "
        "to_dicts().",
    ),
)

RUNTIME = Runtime(remedies=_REMEDIES)
