"""Helps a new user to start: demo, doctor and init."""
