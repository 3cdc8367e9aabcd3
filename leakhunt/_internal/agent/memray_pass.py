"""Runs the scenario again, without the probe, with memray watching the stretch that leaked."""

import asyncio
import inspect
import json
import sys
import time
from typing import Any

from .scenario import load_scenario


def main(orders_text: str) -> None:
    orders = json.loads(orders_text)
    sys.argv[:] = [orders["scenario"]]  # memray stores these, and the orders hold parameters
    scenario = load_scenario(orders["scenario"], orders["path"], orders["parameters"])
    loop = asyncio.new_event_loop()

    def complete(outcome: Any) -> Any:
        return loop.run_until_complete(outcome) if inspect.isawaitable(outcome) else outcome

    def run(iterations: range, deadline: float) -> None:
        for i in iterations:
            value = i
            for call in scenario.stages.values():
                value = complete(call(state, value))
            if time.monotonic() > deadline:
                return

    state = scenario.set_up(complete)
    run(range(orders["first"]), float("inf"))
    sys.path.append(orders["memray_folder"])  # last, so that the scenario's own packages win
    import memray

    with memray.Tracker(
        orders["capture"],
        native_traces=True,
        trace_python_allocators=True,
        file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS,
    ):
        run(range(orders["first"], orders["last"]), time.monotonic() + orders["seconds"])
    if scenario.teardown:
        complete(scenario.teardown(state))
