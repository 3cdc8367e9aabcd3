"""Judges two sides against each other."""
