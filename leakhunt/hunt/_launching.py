"""Starts the agent in a target, proves that the probe is in it, and gives it its orders."""

import os
import time

from leakhunt.agent._channel import ORDERS
from leakhunt.allocators._catalogue import Allocator
from leakhunt.capture._cgroup import memory_limit_bytes
from leakhunt.capture._interpreter import Interpreter
from leakhunt.capture._secrets import stored_settings
from leakhunt.capture._target import DUMP_SIGNAL, Target, agent_command
from leakhunt.capture.probe._takeover import verify_target
from leakhunt.hunt._options import Harness, SoakOptions
from leakhunt.record._recording import Recording

# The probe starts before the interpreter does, so it has either done so by now or never will.
_PROBE_SECONDS = 30.0


def start_agent(
    target: Target,
    options: SoakOptions,
    harness: Harness,
    allocator: Allocator,
    interpreter: Interpreter,
) -> Recording:
    """What is known of the soak before it begins. The agent then waits for its orders."""
    notes = []
    # Debug hooks pad every object, and would be measured in its place.
    for name in ("PYTHONDEVMODE", "PYTHONMALLOC"):
        if target.environment.get(name, "") not in ("", "malloc", "pymalloc", "default"):
            notes.append(f"{name}={target.environment.pop(name)} was left out of the soak.")
    for name in harness.unset_variables:
        target.environment.pop(name, None)
    target.start(agent_command(interpreter, harness.agent_module, str(target.spool)))
    deadline = time.monotonic() + _PROBE_SECONDS
    while target.probed.tables is None and target.exit_code is None and time.monotonic() < deadline:
        target.follow(0.003)
    target.follow(0.001)
    if target.probed.tables is None:
        target.check_room()
    verify_target(target, allocator)
    return Recording(
        allocator=allocator.name,
        pid=target.pid,
        allocator_library=os.path.realpath(target.probed.journal.servers["malloc"]),
        allocator_preload=allocator.preload,
        allocator_package=allocator.debian_package,
        allocator_settings=stored_settings(target.environment, allocator.variable_prefixes),
        python_version=interpreter.version_text,
        packages=interpreter.packages,
        warmup_iterations=options.warmup_iterations,
        memory_limit=options.memory_limit_bytes or memory_limit_bytes(),
        harness_modules=list(harness.modules),
        notes=notes,
    )


def give_orders(
    target: Target, options: SoakOptions, harness: Harness, scenario_path: str | None
) -> None:
    orders = {
        "scenario": options.scenario,
        "path": scenario_path,
        "parameters": options.parameters,
        "iterations": options.iterations,
        "seconds": options.duration_seconds if options.has_length else harness.most_seconds,
        "threads": options.threads,
        "check_finite": options.check_finite,
        "keeps_private": options.keeps_private,
        "preload": target.preload,
        "supervisor_pid": os.getpid(),
        "dump_signal": DUMP_SIGNAL,
        "hidden_paths": harness.hidden_paths,
        "harness": harness.orders,
    }
    target.probed.send(ORDERS, orders)
