"""Says that an array grows only when Python code replaces it, so its holder is to blame."""

from ..judge.runtime import Runtime

RUNTIME = Runtime(array_types=("numpy.ndarray",))
