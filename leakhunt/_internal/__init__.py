"""Everything below this package is private, and may change in any release."""
