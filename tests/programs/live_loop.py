"""A service with a heap from before any attach, whose faults are named on its command line."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time

libc = ctypes.CDLL(None)
KEPT = []
CACHE = {key: bytes(2000) for key in range(5000)}


def step(i):
    if "python" in sys.argv:
        KEPT.append(bytes(3000))  # python leak
    if "native" in sys.argv:
        libc.malloc(4000)  # native leak
    if "turnover" in sys.argv:
        CACHE[i % 5000] = bytes(2000)
    if "drain" in sys.argv and CACHE:
        CACHE.popitem()
    if "children" in sys.argv:
        subprocess.run(["true"], capture_output=True, check=True)
        child = multiprocessing.get_context("fork").Process(target=int)
        child.start()
        child.join()
        time.sleep(0.5)


print("up", flush=True)
if "daemon" in sys.argv:
    if os.fork() or (os.setsid(), os.fork())[1]:
        os._exit(0)
    print(os.getpid(), flush=True)
while "recycled" in sys.argv:
    if not os.fork():
        for i in range(400):
            step(i)
            KEPT.append(bytes(30_000))  # worker's leak
            time.sleep(0.06)
        os._exit(0)
    os.wait()
for i in range(150_000):
    step(i)
    time.sleep(0.003)
