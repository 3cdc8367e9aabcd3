"""Runs soaks on a Dask cluster, and marks the tasks of a Dask worker."""
