"""Compares two scenarios or two saved runs."""
