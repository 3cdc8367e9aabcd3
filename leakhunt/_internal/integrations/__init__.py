"""Connects leakhunt to pytest, Dask and Prometheus."""
