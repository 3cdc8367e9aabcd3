"""Keeps two workers busy. Both hold results for it, and only the first is given tasks that leak."""

import ctypes
import itertools
import sys

from distributed import Client, get_worker, wait


def lose(i):
    ctypes.pythonapi.malloc(3000)  # lost


def hoard(i):
    vars(get_worker()).setdefault("seen", []).append(bytes(6000))  # hoarded


def tidy(i):
    return bytes(9000)


if __name__ == "__main__":
    with Client(sys.argv[1]) as client:
        client.wait_for_workers(2)
        leaky, healthy = sorted(client.nthreads())
        kept = []
        for start in itertools.count(0, 20):
            numbers = range(start, start + 10)
            tasks = client.map(tidy, numbers, workers=leaky)
            tasks += client.map(tidy, numbers, workers=healthy, pure=False)
            tasks += client.map(tidy, numbers, workers=healthy, pure=False)
            kept += tasks
            tasks += client.map(lose, numbers, workers=leaky)
            tasks += client.map(hoard, numbers, workers=leaky)
            wait(tasks)
