"""Private. Launches and supervises a target, and turns what the probe saw into a recording."""
