"""Decides what may be stored of command lines, settings and quoted text."""
