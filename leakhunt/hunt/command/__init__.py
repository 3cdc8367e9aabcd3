"""Private. Soaks any command, and every process that it starts."""
