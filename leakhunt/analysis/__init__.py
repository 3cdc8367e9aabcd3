"""Private. Pure functions from a recording to a verdict."""
