"""Reads a process that the probe is not in."""
