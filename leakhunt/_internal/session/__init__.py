"""Follows a workload from its start to its last recording."""
