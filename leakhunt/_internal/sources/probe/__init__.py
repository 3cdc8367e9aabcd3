"""Reads what the probe writes."""
