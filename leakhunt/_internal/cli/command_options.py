"""The options with which `run` and `gate` soak a command."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from leakhunt._internal.cli import options as shared
from leakhunt._internal.cli.metrics import metrics_option
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.stopping import Stopper
from leakhunt._internal.options.soak import RunOptions
from leakhunt._internal.options.traffic import DEFAULT_CONCURRENCY, plan_traffic

TRAFFIC_FLAGS = ("url", "method", "headers", "concurrency", "ready_seconds")

command_options = shared.stacked(
    shared.allocator_option,
    click.option(
        "--duration",
        "duration_seconds",
        type=shared.DURATION,
        help="End the command after this long. With --url, it counts from when it is ready.",
    ),
    click.option(
        "--iterations", type=shared.COUNT, help="End it after this many requests or marks."
    ),
    shared.warmup_option,
    shared.environment_option,
    shared.memory_limit_option,
    click.option(
        "--stall-timeout",
        "stall_seconds",
        type=shared.DURATION,
        help="Stop if replies or marks cease for this long. Default: 10m, if the run has an end.",
    ),
    shared.input_option,
    metrics_option,
    shared.keep_private_option,
    shared.out_option,
    shared.json_option,
)
traffic_options = shared.stacked(
    click.option("--url", metavar="URL", help="Drive the command with requests to this URL."),
    click.option("--method", metavar="NAME", help="Default: POST with --input, or else GET."),
    click.option(
        "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="May be repeated."
    ),
    click.option(
        "--concurrency",
        type=shared.COUNT,
        help=f"Requests in flight at once. Default: {DEFAULT_CONCURRENCY}.",
    ),
    click.option(
        "--ready-timeout",
        "ready_seconds",
        type=shared.DURATION,
        help="How long the server may take to answer its first request. Default: 5m.",
    ),
)


def flag_of(name: str) -> str:
    return next(
        each.opts[0] for each in click.get_current_context().command.params if each.name == name
    )


def read_run_options(
    command: tuple[str, ...],
    flags: dict[str, Any],
    logs_output: bool,
    new_stopper: Callable[[], Stopper] | None = None,
) -> RunOptions:
    """With `new_stopper`, even a command that is not driven ends once there is an answer."""
    given = {name: value for name, value in flags.items() if value not in (None, (), {})}
    for name in given.keys() - {each.name for each in fields(RunOptions)} - set(TRAFFIC_FLAGS):
        raise UsageError(f"{flag_of(name)} is for a scenario, not a command. Leave it out.")
    traffic = None
    if url := given.pop("url", None):
        method, headers = given.pop("method", None), given.pop("headers", ())
        traffic = plan_traffic(
            url, method, headers, given.get("inputs", ()), given.pop("concurrency", None)
        )
    for name in given.keys() & {*TRAFFIC_FLAGS, "inputs"} if not traffic else ():
        raise UsageError(f"{flag_of(name)} shapes requests, so it needs --url.")
    has_length = "iterations" in given or "duration_seconds" in given
    return RunOptions(
        command=command,
        traffic=traffic,
        logs_output=logs_output,
        new_stopper=None if has_length else new_stopper or (Stopper if traffic else None),
        **given,
    )
