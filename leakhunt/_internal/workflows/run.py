"""A run: any command, once under each allocator, recorded into one run folder."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from leakhunt._internal.allocators.catalogue import Allocator
from leakhunt._internal.errors import LeakhuntError, UsageError
from leakhunt._internal.launch.interpreter import find_interpreter
from leakhunt._internal.launch.programs import Obstacle, find_obstacle
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.launch.takeover import try_allocator
from leakhunt._internal.model.recording import Run
from leakhunt._internal.options.soak import Listener, RunOptions, check_length
from leakhunt._internal.privacy.commands import process_name
from leakhunt._internal.privacy.stored import Privacy
from leakhunt._internal.store.saving import LastingFolder
from leakhunt._internal.workflows.allocators import choose_allocators
from leakhunt._internal.workflows.outcome import (
    Outcome,
    conclude_run,
    fresh_folder,
    mark_cut_short,
    new_manifest,
    repeating_flags,
)
from leakhunt._internal.workloads.command import TreeSupervisor
from leakhunt._internal.workloads.traffic.bodies import read_request_bodies
from leakhunt._internal.workloads.traffic.client import Traffic

DEFAULT_CONCURRENCY = 4
_MOST_CONCURRENCY = 512
# With the few that are always sent, common servers take 100.
_MOST_HEADERS = 90
_TOKEN = r"[\w!#$%&'*+.^`|~-]+"


def _check_url(url: str) -> None:
    example = "Write it like http://127.0.0.1:8000/predict."
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UsageError(f"--url needs a scheme, a host and a valid port. {example}")
    if parts.username or parts.password:
        raise UsageError('--url cannot hold a password. Use --header "Authorization: ...".')
    if not re.fullmatch(r"[!-~]+", url):
        raise UsageError("--url has a space or a letter outside ASCII. Percent-encode it.")


def plan_traffic(
    url: str,
    method: str | None,
    headers: Sequence[str],
    inputs: Sequence[Path],
    concurrency: int | None,
) -> Traffic:
    _check_url(url)
    if len(headers) > _MOST_HEADERS:
        raise UsageError(f"--header is given {len(headers)} times. Give up to {_MOST_HEADERS}.")
    # A header is not quoted back, since it may be a secret.
    matches = [re.fullmatch(rf"({_TOKEN}):\s*([ -~]*)", each.strip(), re.ASCII) for each in headers]
    if not all(matches):
        raise UsageError('--header takes a name and a value in ASCII, as in "Accept: text/plain".')
    if method and not re.fullmatch(_TOKEN, method, re.ASCII):
        raise UsageError(f"--method is {method!r}. Give one such as GET, POST or PUT.")
    if concurrency is not None and not 1 <= concurrency <= _MOST_CONCURRENCY:
        raise UsageError(f"--concurrency is {concurrency}. Give 1 to {_MOST_CONCURRENCY}.")
    return Traffic(
        url=url,
        method=(method or ("POST" if inputs else "GET")).upper(),
        headers={match[1].title(): match[2] for match in matches if match},
        bodies=[(body.content, body.content_type) for body in read_request_bodies(inputs)],
        concurrency=concurrency or DEFAULT_CONCURRENCY,
    )


def _check_program(program: str, path: str, listener: Listener) -> None:
    obstacle = find_obstacle(path)
    if obstacle in (Obstacle.SETUID, Obstacle.CAPABILITIES):
        raise UsageError(f"{program} {obstacle.cause}. {obstacle.remedy}")
    if obstacle:  # it may be only a launcher
        listener.on_remark(
            f"{program} {obstacle.cause}. Only the programs that it starts can be measured. "
            f"{obstacle.remedy}"
        )


def _check_command(options: RunOptions, listener: Listener) -> str:
    """Return the path of the command's program."""
    program = options.command[0]
    if path := shutil.which(program, path=options.environment.get("PATH")):
        _check_program(program, path, listener)
        return path
    if os.path.isfile(program):
        remedy = "Put its interpreter before it, or make it executable and write ./ before it."
    elif " " in program:
        remedy = "Leave the quotes off, or for a shell's syntax use: -- sh -c '...'"
    else:
        remedy = "Check its name, or give its path."
    raise UsageError(f"{program} is not a program that can be run. {remedy}")


def _repeating_command(
    options: RunOptions, allocators: list[Allocator], privacy: Privacy
) -> list[str]:
    words = ["leakhunt", "run", *repeating_flags(options, allocators)]
    if traffic := options.traffic:
        words += ["--url", privacy.url(traffic.url), "--method", traffic.method]
        words += ["--concurrency", str(traffic.concurrency)]
        for name, value in privacy.headers(traffic.headers).items():
            words += ["--header", f"{name}: {value}"]
    return [*words, "--", *privacy.command(options.command)]


def run(options: RunOptions, listener: Listener | None = None) -> Outcome:
    """Wrong input raises before anything is written. A command that fails is an outcome."""
    listener = listener or Listener()
    check_length(options)
    program_path = _check_command(options, listener)
    allocators = choose_allocators(options.allocators, listener.on_remark)
    for allocator in {each.library: each for each in allocators}.values():
        try_allocator(allocator, find_interpreter(None))
    privacy = Privacy(options.keeps_private, options.environment)
    command = privacy.command(options.command)
    manifest = new_manifest(shlex.join(command), _repeating_command(options, allocators, privacy))
    path = options.out or fresh_folder(process_name(options.command, program_path))
    whole, trouble = Run(manifest, []), None
    with Interruption() as interruption:
        folder = LastingFolder(path, manifest, listener.on_remark)
        for allocator in allocators:
            if interruption.count and whole.recordings:
                mark_cut_short(folder, whole.recordings[-1])
                break
            supervisor = TreeSupervisor(options, allocator, privacy, folder, interruption, listener)
            try:
                whole.recordings += supervisor.run()
            except LeakhuntError as error:
                if whole.recordings and not isinstance(error, UsageError):
                    trouble = str(error)
                    break
                if not manifest.processes:
                    folder.discard()
                raise
            if trouble := supervisor.trouble:
                break
        return conclude_run(folder, whole, listener, trouble)
