"""Finds which Python objects hold the blocks that grew."""
