"""Finds slow memory leaks in native-backed inference, and names the line.

Only the names in ``__all__`` are public. Every subpackage and module below is private.
"""

from leakhunt._marks import mark

__all__ = ["__version__", "mark"]

__version__ = "0.1.0"
