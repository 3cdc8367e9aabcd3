"""Private. Turns a scenario's name into a file, its parameters and an interpreter."""
