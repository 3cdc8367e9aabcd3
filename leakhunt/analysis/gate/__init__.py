"""Private. Holds a result against budgets, suppressions and a baseline."""
