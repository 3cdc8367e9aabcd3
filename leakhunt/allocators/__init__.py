"""Private. Finds, installs and verifies allocators."""
