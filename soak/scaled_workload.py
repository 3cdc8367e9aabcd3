"""Does a fixed amount of work in each thread of each process, at a fixed pace, and leaks a little.

Its arguments are the processes, the threads of each, the live blocks of each, and the seconds.
"""

import ctypes
import multiprocessing
import sys
import threading
import time

STEPS_PER_SECOND = 20
libc = ctypes.CDLL(None)


def work(seconds: int) -> None:
    began = time.monotonic()
    for step in range(seconds * STEPS_PER_SECOND):
        sorted(str(number) * (1 + number % 300) for number in range(step, step + 300))
        libc.malloc(64)
        time.sleep(max(0, began + step / STEPS_PER_SECOND - time.monotonic()))


def serve(threads: int, blocks: int, seconds: int) -> None:
    live = [bytes(40 + number % 600) for number in range(blocks)]
    workers = [threading.Thread(target=work, args=[seconds]) for _ in range(threads)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    del live


if __name__ == "__main__":
    processes, *sizes = map(int, sys.argv[1:])
    children = [multiprocessing.Process(target=serve, args=sizes) for _ in range(processes)]
    for child in children:
        child.start()
    for child in children:
        child.join()
