"""Private. Reads a process that has no probe in it."""
