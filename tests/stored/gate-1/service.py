import ctypes
import os

libc = ctypes.CDLL(None)


def upstream():
    libc.malloc(200)


def step(state, i):
    upstream()
    libc.malloc(int(os.environ["OWN_BYTES"]))
