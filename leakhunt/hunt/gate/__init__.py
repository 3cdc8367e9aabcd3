"""Private. Gates a soak, a command, a saved run or a plan."""
