"""Judges the series that are read from outside a process."""
