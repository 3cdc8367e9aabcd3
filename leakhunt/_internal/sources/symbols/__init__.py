"""Turns addresses into functions, files and lines."""
