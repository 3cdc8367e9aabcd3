"""Writes the command that repeats a run, with private values in their stored form."""

from dataclasses import replace
from typing import TypeVar

from ..allocators.catalogue import Allocator
from ..privacy.stored import Privacy, stored_parameters, stored_variables
from .settings import write_flags
from .soak import AttachOptions, RunOptions, SoakOptions

_Options = TypeVar("_Options", SoakOptions, RunOptions)


def _as_stored(options: _Options, allocators: list[Allocator]) -> _Options:
    return replace(
        options,
        allocators=tuple(each.name for each in allocators),
        environment=stored_variables(options.environment, options.keeps_private),
    )


def repeating_soak(
    options: SoakOptions, allocators: list[Allocator], scenario_file: str | None
) -> list[str]:
    parameters = stored_parameters(options.parameters, scenario_file, options.keeps_private)
    stored = replace(_as_stored(options, allocators), parameters=parameters)
    return ["leakhunt", "soak", options.scenario, *write_flags(stored)]


def repeating_run(options: RunOptions, allocators: list[Allocator], privacy: Privacy) -> list[str]:
    stored = replace(_as_stored(options, allocators), url=None, headers=())
    if traffic := options.traffic:
        url, headers = privacy.url(traffic.url), privacy.headers(traffic.headers)
        stored = replace(stored, url=url, headers=tuple(map(": ".join, headers.items())))
    return ["leakhunt", "run", *write_flags(stored), "--", *privacy.command(options.command)]


def repeating_attach(options: AttachOptions, pid: int) -> list[str]:
    return ["leakhunt", "attach", str(pid), *write_flags(options)]
