"""Answers the supervisor's questions about what holds the blocks that grew.

In a program that was started with no agent, the probe runs `main` once the measurement is over.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from .channel import CALL_OFF, KEEPERS, POLL_SECONDS, REQUEST, Channel
from .messages import Answers, Inspected, MayKeep, More, Request
from .probe import Probe
from .unpatched import real

# The supervisor follows the pointers of one process at a time.
_KEEPERS_PATIENCE_NS = 40_000_000_000


def thread_names() -> dict[int, str]:
    return {each.native_id or 0: each.name for each in threading.enumerate()}


def answer_request(
    channel: Channel,
    module: ModuleType,
    roots: Mapping[str, object],
    stages: Mapping[str, Callable[..., Any]],
    run_more: Callable[[int, int], int] | None,
    is_called_off: Callable[[], object] | None = None,
) -> Inspected:
    """Search for holders. `run_more` takes a number of iterations and a deadline.

    The probe gives `is_called_off` in a live service, where the search works in slices of time.
    """
    # These are imported only now, so that none of them is in the measurement.
    from .holders.budget import Budget

    names = thread_names()
    request: Request = channel.receive(REQUEST)
    # It comes first, so that it counts the next import.
    budget = Budget(
        request["room_bytes"],
        lambda: channel.has(CALL_OFF) or bool(is_called_off and is_called_off()),
        spares_service=is_called_off is not None,
    )
    answers, problem = Answers({}, {}, [], {}), None

    def ask_for_keepers(question: MayKeep) -> list[int]:
        channel.send(question)
        end_ns = real.monotonic_ns() + _KEEPERS_PATIENCE_NS
        while not channel.has(KEEPERS):
            if real.monotonic_ns() > end_ns:
                return []
            budget.check()  # which also collects the garbage that other threads make meanwhile
            real.sleep(POLL_SECONDS)
        return list(channel.receive(KEEPERS))

    try:
        from .holders.search import Subject, inspect_after_soak

        subject = Subject(module, roots, stages)
        answers = inspect_after_soak(request, subject, budget, run_more, ask_for_keepers)
    except Exception as error:  # it reads arbitrary objects; the verdict stands without it
        problem = type(error).__name__
    return Inspected(answers, budget.cost(), names, problem)


def _waiter_for_more(channel: Channel) -> Callable[[int, int], int]:
    count_iterations = Probe().iterations_begun

    def wait_for_more(iterations: int, end_ns: int) -> int:
        begun = count_iterations()
        channel.send(More(iterations))
        while count_iterations() < begun + iterations and real.monotonic_ns() < end_ns:
            real.sleep(4 * POLL_SECONDS)
        return count_iterations() - begun

    return wait_for_more


def main(stem: str, is_exiting: bool, is_called_off: Callable[[], object] | None = None) -> None:
    channel = Channel(f"{stem}.mail")
    # A live service is not put under tracemalloc, which would slow it several times over.
    run_more = None if is_exiting or is_called_off else _waiter_for_more(channel)
    answer = answer_request(channel, sys.modules["__main__"], {}, {}, run_more, is_called_off)
    with contextlib.suppress(OSError):
        channel.send(answer)
    if is_called_off:  # the next search may come from another folder, or another release
        for name in [each for each in list(sys.modules) if each.startswith("_leakhunt_agent")]:
            del sys.modules[name]
