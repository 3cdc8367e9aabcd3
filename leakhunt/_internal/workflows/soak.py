"""A soak: one fresh process for each allocator, recorded into one run folder."""

from collections.abc import Iterator
from dataclasses import replace

from ..allocators.catalogue import Allocator
from ..errors import UsageError
from ..launch.tree import try_allocator
from ..options.soak import SoakOptions, check_length, repeating_soak
from ..session.listener import Listener
from ..session.session import StopPolicy
from ..workloads.scenario import Harness, ScenarioWorkload
from .allocators import choose_allocators
from .loading.djl import PreparedModel, prepared_model
from .loading.scenario_python import interpreter_for
from .loading.scenarios import Located, locate_scenario
from .memray import add_memray_capture, provide_memray
from .outcome import Outcome, fresh_folder, new_manifest, record_run


def _locate(options: SoakOptions) -> Located:
    return locate_scenario(
        options.scenario, options.parameters, options.python, options.environment
    )


def check_scenario(options: SoakOptions) -> Located | None:
    """Raise now what a soak would raise about the scenario. Return None for a DJL model."""
    with prepared_model(options) as model:
        return None if model else _locate(options)


def _interleaved(allocators: list[Allocator], repeat: int) -> Iterator[Allocator]:
    """Run every other round backwards, so that a drift in the machine favours no allocator."""
    for round_number in range(repeat):
        yield from allocators[:: -1 if round_number % 2 else 1]


def soak(
    options: SoakOptions, listener: Listener | None = None, harness: Harness | None = None
) -> Outcome:
    """Raise for wrong input before anything is written. A workload that fails is an outcome."""
    with prepared_model(options) as model:
        return _soak(options, model, listener or Listener(), harness or Harness())


def _soak(
    options: SoakOptions, model: PreparedModel | None, listener: Listener, harness: Harness
) -> Outcome:
    check_length(options)
    if not (model or harness.command):
        scenario = _locate(options)
    elif options.parameters:
        raise UsageError("Parameters are for a scenario, and not for a test. Leave them out.")
    else:
        scenario = Located(model.path if model else None, None)
    allocators = choose_allocators(options.allocators, listener.on_remark)
    interpreter = interpreter_for(
        model.handler if model else scenario, options.python, listener.on_remark
    )
    # The first allocator is checked as it starts, and a tuning along with its allocator.
    for allocator in {each.library: each for each in allocators[1:]}.values():
        try_allocator(allocator, interpreter)
    if options.memray:
        provide_memray(interpreter)
    command = harness.command or repeating_soak(options, allocators, scenario.path)
    manifest = new_manifest(options.scenario, command)
    options = replace(options, parameters=scenario.parameters)
    if model:
        options = replace(options, environment=model.environment)
        harness = replace(harness, work=model.work, inputs=model.inputs)
    path = options.out or fresh_folder(options.scenario)
    policy = StopPolicy(
        iterations=options.iterations,
        seconds=options.duration_seconds,
        new_stopper=harness.new_stopper,
        most_seconds=harness.most_seconds,
    )
    workloads = (
        ScenarioWorkload(options, harness, allocator, interpreter, scenario.path)
        for allocator in _interleaved(allocators, options.repeat)
    )
    outcome = record_run(workloads, policy, path, manifest, listener)
    if options.memray and not any(each.status == "interrupted" for each in outcome.result.runs):
        add_memray_capture(outcome, options, scenario.path, interpreter, listener.on_remark)
    return outcome
