"""Judges a tree of processes."""
