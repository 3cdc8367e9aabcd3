"""The types of a recording and of a result."""
