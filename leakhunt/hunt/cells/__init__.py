"""Private. Runs many soaks: in turn, side by side or elsewhere."""
