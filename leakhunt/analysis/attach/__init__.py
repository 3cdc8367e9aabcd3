"""Private. Judges a process that was seen only from outside."""
