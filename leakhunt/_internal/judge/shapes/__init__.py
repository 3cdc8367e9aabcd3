"""Tells steady growth from growth that slows or stops."""
