"""Private. Runs in the target's interpreter (3.10 or newer), on the standard library alone."""
