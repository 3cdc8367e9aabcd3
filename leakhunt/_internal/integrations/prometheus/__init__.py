"""Serves the figures of a running soak to Prometheus."""
