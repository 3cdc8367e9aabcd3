"""Measures processes: through the probe, /proc and NVML."""
