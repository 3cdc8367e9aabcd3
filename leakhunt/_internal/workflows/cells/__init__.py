"""Runs independent soaks in turn, side by side or on a cluster."""
