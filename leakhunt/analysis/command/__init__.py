"""Private. Judges the processes of a command's tree."""
