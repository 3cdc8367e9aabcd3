"""Runs inside the target, from Python 3.10, on the standard library alone."""
