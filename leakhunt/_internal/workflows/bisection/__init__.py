"""Finds the release of a package that brought a leak, or that fixed it."""
