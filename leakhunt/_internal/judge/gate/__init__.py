"""Holds a result against budgets."""
