"""Private. Watches a process that is already running."""
