"""The objects whose memory CPython hands on to the next of their type, without freeing it."""

FREE_LISTED = (dict, list, tuple, float, slice, range)
LARGEST_RECYCLED_BYTES = 256
