"""Writes the command that repeats a run."""

from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.options.attach import AttachOptions
from leakhunt._internal.options.soak import RunOptions, SharedOptions, SoakOptions
from leakhunt._internal.privacy.stored import Privacy, stored_parameters, stored_variables


def repeating_flags(options: SharedOptions, allocators: list[Allocator]) -> list[str]:
    flags = [word for path in options.inputs for word in ("--input", str(path))]
    flags += [word for allocator in allocators for word in ("--allocator", allocator.name)]
    for flag, value in (
        ("--iterations", options.iterations),
        ("--duration", options.duration_seconds and f"{options.duration_seconds:g}s"),
        ("--warmup", options.warmup_iterations),
        ("--memory-limit", options.memory_limit_bytes and f"{options.memory_limit_bytes}B"),
    ):
        flags += [flag, str(value)] if value else []
    for name, setting in stored_variables(options.environment, options.keeps_private).items():
        flags += ["--env", f"{name}={setting}"]
    return flags + ["--keep-private"] * options.keeps_private


def repeating_soak(
    options: SoakOptions, allocators: list[Allocator], scenario_file: str | None
) -> list[str]:
    command = ["leakhunt", "soak", options.scenario, *repeating_flags(options, allocators)]
    parameters = stored_parameters(options.parameters, scenario_file, options.keeps_private)
    for name, text in parameters.items():
        command += ["--param", f"{name}={text}"]
    command += ["--check-finite"] * options.check_finite
    for flag, value in (
        ("--python", options.python),
        ("--threads", options.threads > 1 and options.threads),
        ("--repeat", options.repeat > 1 and options.repeat),
    ):
        command += [flag, str(value)] if value else []
    return command


def repeating_run(options: RunOptions, allocators: list[Allocator], privacy: Privacy) -> list[str]:
    words = ["leakhunt", "run", *repeating_flags(options, allocators)]
    if traffic := options.traffic:
        words += ["--url", privacy.url(traffic.url), "--method", traffic.method]
        words += ["--concurrency", str(traffic.concurrency)]
        for name, value in privacy.headers(traffic.headers).items():
            words += ["--header", f"{name}: {value}"]
    return [*words, "--", *privacy.command(options.command)]


def repeating_attach(options: AttachOptions, pid: int) -> list[str]:
    words = ["leakhunt", "attach", str(pid), "--duration", f"{options.duration_seconds:g}s"]
    return words + ["--memray"] * options.memray + ["--keep-private"] * options.keeps_private
