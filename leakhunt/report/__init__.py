"""Private. Draws a result for people and for other tools."""
