"""Finds, installs and verifies allocators."""
