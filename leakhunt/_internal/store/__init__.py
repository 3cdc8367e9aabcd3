"""Writes and reads run folders, in every released format."""
