"""Answers the supervisor's questions inside a program that was started with no agent.

The probe runs this once, when the measurement is over.
"""

import contextlib
import ctypes
import sys
import threading
import time

from .channel import CALL_OFF, REQUEST, Channel
from .holders.budget import Budget

_POLL_SECONDS = 0.02


def main(stem: str, is_exiting: bool) -> None:
    channel = Channel(f"{stem}.mail")
    count_iterations = ctypes.PyDLL(None).leakhunt_iterations
    count_iterations.restype = ctypes.c_int64

    def wait_for_more(iterations: int, end_ns: int) -> int:
        begun = count_iterations()
        channel.send("more")
        while count_iterations() < begun + iterations and time.monotonic_ns() < end_ns:
            time.sleep(_POLL_SECONDS)
        return int(count_iterations() - begun)

    names = {str(each.native_id): each.name for each in threading.enumerate()}
    request = channel.receive(REQUEST)
    budget = Budget(request["room_bytes"], lambda: channel.has(CALL_OFF))
    try:
        # It is imported only now, so that the budget counts the import.
        from .holders.search import Subject, inspect_after_soak

        subject = Subject(sys.modules["__main__"], {}, {})
        answer = inspect_after_soak(request, subject, budget, None if is_exiting else wait_for_more)
    except Exception as error:  # it reads arbitrary objects; the verdict stands without it
        answer = {"problem": type(error).__name__}
    with contextlib.suppress(OSError):
        channel.send("inspected", thread_names=names, cost=budget.cost(), **answer)
