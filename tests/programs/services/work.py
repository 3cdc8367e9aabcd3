"""What each framework's service does. Only a rerank of a long text leaks, in the way of FAULT."""

import collections
import ctypes
import os
import threading

FAULT = os.environ.get("FAULT", "native")
KEPT, RECENT = [], collections.deque(maxlen=50)
libc = ctypes.CDLL(None)


def tokenise(text, is_rerank):
    tokens = [text.upper(), {"length": len(text)}]
    if FAULT == "cached":
        RECENT.append(tokens)
    if is_rerank and len(text) > 500:
        if FAULT == "native":
            libc.malloc(3000)
        elif FAULT == "text":
            KEPT.append(text)
        elif FAULT in ("tokens", "cached"):
            KEPT.append(tokens)
        elif FAULT == "uneven":
            for _ in range(3000 if text.endswith("!") else 1):
                libc.malloc(16)
        elif FAULT == "descriptor":
            os.open(os.devnull, os.O_RDONLY)
        elif FAULT == "later":
            threading.Timer(0.15, lose).start()
        elif FAULT == "failure":
            lose()
            raise ValueError("too long")
    return len(tokens)


def lose():
    libc.malloc(3000)
