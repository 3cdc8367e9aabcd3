"""Sends requests to a server."""
