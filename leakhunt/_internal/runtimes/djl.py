"""Describes DJL: the frames of Serving's Python engine, and the Java library's usual leaks."""

from ..judge.remedies import Remedy
from ..judge.runtime import Runtime

_REMEDIES = (
    Remedy(
        cause="an NDManager that is not closed",
        kinds=("native", "java"),
        frames=r"^ai\.djl\.\S*ND(Manager|Array)\S*\.",
        advice="An NDArray lives until its NDManager is closed. At this line, use a manager for "
        "the request in try-with-resources: try (NDManager scope = manager.newSubManager()).",
    ),
)

RUNTIME = Runtime(
    # djl_python is on no index, so it is mostly run from a checkout and not from site-packages.
    owns=lambda frame: "/djl_python/" in (frame.file or ""),
    remedies=_REMEDIES,
)
