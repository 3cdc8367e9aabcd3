"""Reads GPU memory from NVIDIA's driver."""
