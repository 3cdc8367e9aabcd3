"""Private. Finds what grew, and judges the shape of its growth."""
