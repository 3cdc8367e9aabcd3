"""What each framework's service does. Only a rerank of a long text leaks, in the way of FAULT."""

import ctypes
import os
import threading

FAULT = os.environ.get("FAULT", "native")
KEPT = []
libc = ctypes.CDLL(None)


def tokenise(text, is_rerank):
    tokens = [text.upper(), {"length": len(text)}]
    if is_rerank and len(text) > 500:
        if FAULT == "native":
            libc.malloc(3000)
        elif FAULT == "text":
            KEPT.append(text)
        elif FAULT == "tokens":
            KEPT.append(tokens)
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
