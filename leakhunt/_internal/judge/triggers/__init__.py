"""Finds what sets a leak off: by trials that send inputs apart, or from what was recorded."""
