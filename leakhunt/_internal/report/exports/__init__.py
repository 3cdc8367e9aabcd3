"""Writes other tools' formats."""
