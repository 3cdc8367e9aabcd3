import io

import numpy as np


def from_nd_list(content):
    """Only the npz form."""
    return list(np.load(io.BytesIO(content)).values())
