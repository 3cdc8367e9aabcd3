"""Private. Loads the probe into a process, and reads what it writes."""
