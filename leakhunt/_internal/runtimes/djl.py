"""DJL Serving's Python engine."""

from ..judge.runtime import Runtime

# djl_python is on no index, so it is mostly run from a checkout and not from site-packages.
RUNTIME = Runtime(owns=lambda frame: "/djl_python/" in (frame.file or ""))
