"""Turns recordings into verdicts. It is pure, and names no framework."""
