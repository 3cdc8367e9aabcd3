"""Finds slow memory leaks in native-backed inference, and names the line.

Only the names in ``__all__`` are public. Everything in ``_internal`` is private.
"""

# Importing typing would delay the command line's handlers of signals.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from leakhunt._internal.api import compare, gate, load, run, soak
    from leakhunt._internal.errors import LeakhuntError, UsageError
    from leakhunt._internal.integrations.dask.plugin import dask_setup
    from leakhunt._internal.marks import mark
    from leakhunt._internal.public_results import (
        Check,
        Comparison,
        Finding,
        Frame,
        GateResult,
        Metric,
        Result,
        Run,
        Trigger,
        TriggerInput,
    )

__all__ = [
    "Check",
    "Comparison",
    "Finding",
    "Frame",
    "GateResult",
    "LeakhuntError",
    "Metric",
    "Result",
    "Run",
    "Trigger",
    "TriggerInput",
    "UsageError",
    "__version__",
    "compare",
    "dask_setup",
    "gate",
    "load",
    "mark",
    "run",
    "soak",
]

__version__ = "0.1.0"

# The lightest first: a service that only marks its stages must not pay for numpy.
_HOMES = ("marks", "integrations.dask.plugin", "errors", "public_results", "api")

if not TYPE_CHECKING:

    def __getattr__(name):
        import importlib

        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"{__name__}._internal.{home}")
            if found := getattr(module, name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
