"""Finds a scenario, and an interpreter that can run it."""
