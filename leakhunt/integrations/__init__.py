"""Private. leakhunt inside other tools."""
