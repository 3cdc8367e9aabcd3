"""Gives a worker 600 tasks. Two kinds leak, and the results of the third are kept."""

import ctypes
import sys
import time

import numpy
from distributed import Client, get_worker, wait


def lose(i):
    ctypes.pythonapi.malloc(3000)  # lost


def hoard(i):
    vars(get_worker()).setdefault("seen", []).append(bytes(6000))  # hoarded


def tidy(i):
    return numpy.ones(1000)


if __name__ == "__main__":
    with Client(sys.argv[1]) as client:
        client.wait_for_workers(1)
        kept, began = [], time.monotonic()
        for start in range(0, 200, 10):
            numbers = range(start, start + 10)
            kept += client.map(tidy, numbers)
            wait([*kept[start:], *client.map(lose, numbers), *client.map(hoard, numbers)])
            time.sleep(max(0, began + start / 22 - time.monotonic()))  # a nanny is judged from 9 s
        time.sleep(600)
