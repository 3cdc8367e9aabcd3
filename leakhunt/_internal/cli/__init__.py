"""The command line. Each command parses, calls a workflow and prints."""
