"""Gives two workers 1,000 tasks. Both hold results, and only the first gets tasks that leak."""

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
        client.wait_for_workers(2)
        leaky, healthy = sorted(client.nthreads())
        kept, began = [], time.monotonic()
        for start in range(0, 200, 10):
            numbers = range(start, start + 10)
            tasks = client.map(tidy, numbers, workers=leaky)
            tasks += client.map(tidy, numbers, workers=healthy, pure=False)
            tasks += client.map(tidy, numbers, workers=healthy, pure=False)
            kept += tasks
            tasks += client.map(lose, numbers, workers=leaky)
            tasks += client.map(hoard, numbers, workers=leaky)
            wait(tasks)
            time.sleep(max(0, began + start / 20 - time.monotonic()))  # a nanny is judged from 9 s
        time.sleep(600)
