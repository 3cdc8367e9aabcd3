"""A leak, and then an ending. It is a scenario, or with `main` a program that marks iterations."""

import contextlib
import ctypes
import os
import signal
import sys
import time

libc = ctypes.CDLL(None)
ENDING, ENDS_AT = os.environ.get("ENDING", "none"), int(os.environ.get("ENDS_AT", "1500"))
PAUSE_SECONDS = float(os.environ.get("PAUSE_SECONDS", "0"))


def step(state, i):
    libc.malloc(64)
    if PAUSE_SECONDS:
        time.sleep(PAUSE_SECONDS)
    if i == ENDS_AT:
        end()


def end():
    if ENDING == "fill-spool":
        # Not from a child, whose own tables would be given back as it ends.
        with open("/dev/shm/ballast", "wb", buffering=0) as file, contextlib.suppress(OSError):
            for _ in range(100):
                file.write(bytes(1 << 20))
    if os.path.exists("hook.sh"):
        os.system("sh hook.sh")
    if ENDING == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif ENDING == "segfault":
        ctypes.string_at(0)
    elif ENDING == "abort":
        os.abort()
    elif ENDING == "_exit":
        os._exit(7)
    elif ENDING == "exit":
        sys.exit(0)
    elif ENDING == "sleep":
        time.sleep(600)
    elif ENDING == "hold-gil":
        lock = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(lock)
    elif ENDING == "flood":
        kept = [b"x" * (8 << 20) for _ in range(250)]  # bounded, in case nothing stops it
        time.sleep(len(kept))


def main(role):
    """As a `worker`, it has a master that outlives it and exits with status 0."""
    if role == "worker" and os.fork():
        os.wait()
        return
    mark = ctypes.PyDLL(None).leakhunt_mark
    for i in range(int(os.environ.get("ITERATIONS", "1000000"))):
        mark(None)
        step(None, i)
        time.sleep(0.0001)


if __name__ == "__main__":
    main(sys.argv[1])
