"""Enters a process that is already running, and follows a tree that leakhunt does not own."""
