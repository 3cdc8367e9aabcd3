"""Starts processes under the probe, and ends all that they started."""
