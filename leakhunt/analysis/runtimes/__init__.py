"""Private. What must be known of a JVM, a GPU, Dask or pytest to judge it fairly."""
