"""A program that builds a large heap of a given shape, and then leaks beside it.

Usage: python large_heaps.py SHAPE OBJECTS WORKERS FOLDER

What leaks is held by a local variable, which is the last place that a search for holders looks.
Each process that has finished leaking writes FOLDER/ready-PID, and waits for FOLDER/go.
"""

import collections
import ctypes
import functools
import gc
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ITERATIONS = 2000


class Node:
    def __init__(self, value: object, following: object = None) -> None:
        self.value = value
        self.following = following


def linked_chain(count: int) -> object:
    head = None
    for _ in range(count // 2):
        head = Node([], head)
    return head


def tree(count: int, width: int) -> object:
    level: list[Any] = [[] for _ in range(count * (width - 1) // width)]
    while len(level) > 1:
        level = [level[start : start + width] for start in range(0, len(level), width)]
    return level[0]


def random_graph(count: int) -> object:
    nodes: list[list[Any]] = [[] for _ in range(count)]
    choices = random.Random(0).choices
    for node in nodes:
        node.extend(choices(nodes, k=2))
    return nodes[0], nodes[1], nodes[2]


def object_array(count: int) -> object:
    import numpy as np

    return np.fromiter(([] for _ in range(count)), object, count)


def full_cache(count: int) -> object:
    cached: Callable[[float], list[object]] = functools.cache(lambda number: [])
    for number in range(count // 3):
        cached(float(number))
    return cached


SHAPES: dict[str, Callable[[int], object]] = {
    "list": lambda count: [[] for _ in range(count)],
    "dict": lambda count: {str(number): [] for number in range(count)},
    "set": lambda count: {(str(number),) for number in range(count // 2)},
    "deque": lambda count: collections.deque([] for _ in range(count)),
    "instances": lambda count: [Node(None) for _ in range(count)],
    "chain": linked_chain,
    "binary-tree": functools.partial(tree, width=2),
    "wide-tree": functools.partial(tree, width=200),
    "graph": random_graph,
    "array": object_array,
    "cache": full_cache,
}


def leak(folder: Path) -> None:
    mark = ctypes.PyDLL(None).leakhunt_mark
    kept = []
    for _ in range(ITERATIONS):
        mark(None)
        kept.append(bytes(300))
        time.sleep(0.0005)
    (folder / f"ready-{os.getpid()}").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    os._exit(0)  # with `kept` still alive, and with no time spent on freeing the heap


if __name__ == "__main__":
    shape, objects, workers, folder = sys.argv[1:]
    gc.disable()  # which makes building the heap several times faster
    HEAP = SHAPES[shape](int(objects))
    gc.freeze()
    gc.enable()
    if not int(workers):
        leak(Path(folder))
    for _ in range(int(workers)):
        if not os.fork():
            leak(Path(folder))
    for _ in range(int(workers)):
        os.wait()
    os._exit(0)
