"""Gates a scenario, a command, a saved run or a plan."""
