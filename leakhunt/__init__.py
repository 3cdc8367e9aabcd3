"""Finds slow memory leaks in native-backed inference, and names the line.

Only the names in ``__all__`` are public. Every subpackage and module below is private.
"""

# Importing typing would delay the command line's handlers of signals.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from leakhunt._api import compare, gate, load, soak
    from leakhunt._errors import LeakhuntError, UsageError
    from leakhunt._marks import mark
    from leakhunt._results import Check, Comparison, Finding, Frame, GateResult, Metric, Result, Run
    from leakhunt.integrations._dask_plugin import dask_setup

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
    "UsageError",
    "__version__",
    "compare",
    "dask_setup",
    "gate",
    "load",
    "mark",
    "soak",
]

__version__ = "0.1.0"

# The lightest first: a service that only marks its stages must not pay for numpy.
_HOMES = ("_marks", "integrations._dask_plugin", "_errors", "_results", "_api")

if not TYPE_CHECKING:

    def __getattr__(name):
        import importlib

        for home in _HOMES if name in __all__ else ():
            if found := getattr(importlib.import_module(f"{__name__}.{home}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
