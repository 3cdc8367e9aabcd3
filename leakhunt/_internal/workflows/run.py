"""Records a command under each allocator, or a process that is already running."""

import contextlib
import os
import shlex
import shutil

from ..errors import UsageError
from ..judge.stopping import Stopper
from ..launch.interpreter import find_interpreter
from ..launch.live.entry import Entrance
from ..launch.programs import Obstacle, find_obstacle
from ..launch.tree import try_allocator
from ..options.soak import (
    AttachOptions,
    RunOptions,
    check_length,
    repeating_attach,
    repeating_run,
    with_traffic,
)
from ..privacy.commands import process_name
from ..privacy.stored import Privacy
from ..session.listener import Listener
from ..session.session import StopPolicy
from ..sources.outside.access import find_process, reading_refusal
from ..sources.outside.memray import check_memray
from ..sources.outside.watched import WatchedProcess
from ..workloads.attached import AttachedWorkload
from ..workloads.command import CommandWorkload
from ..workloads.entered import EnteredWorkload
from .allocators import choose_allocators
from .outcome import Outcome, fresh_folder, new_manifest, record_run


def _check_program(program: str, path: str, listener: Listener) -> None:
    obstacle = find_obstacle(path)
    if obstacle in (Obstacle.SETUID, Obstacle.CAPABILITIES):
        raise UsageError(f"{program} {obstacle.cause}. {obstacle.remedy}")
    if obstacle:  # it may be only a launcher
        listener.on_remark(
            f"{program} {obstacle.cause}. Only the programs that it starts can be measured. "
            f"{obstacle.remedy}"
        )


def find_program(program: str, search_path: str | None = None) -> str:
    if path := shutil.which(program, path=search_path):
        return path
    if os.path.isfile(program):
        remedy = "Put its interpreter before it, or make it executable and write ./ before it."
    elif " " in program:
        remedy = "Leave the quotes off, or for a shell's syntax use: -- sh -c '...'"
    else:
        remedy = "Check its name, or give its path."
    raise UsageError(f"{program} is not a program that can be run. {remedy}")


def _check_command(options: RunOptions, listener: Listener) -> str:
    """Return the path of the command's program."""
    path = find_program(options.command[0], options.environment.get("PATH"))
    _check_program(options.command[0], path, listener)
    return path


def check_run(options: RunOptions) -> None:
    """Raise now what a run would raise about its command and its requests."""
    _check_command(with_traffic(options), Listener())


def run(options: RunOptions, listener: Listener | None = None) -> Outcome:
    """Raise for wrong input before anything is written. A command that fails is an outcome."""
    listener = listener or Listener()
    check_length(options)
    options = with_traffic(options)
    options = options.until_decided(options.new_stopper or Stopper) if options.traffic else options
    program_path = _check_command(options, listener)
    allocators = choose_allocators(options.allocators, listener.on_remark)
    for allocator in {each.library: each for each in allocators}.values():
        try_allocator(allocator, find_interpreter(None))
    privacy = Privacy(options.keeps_private, options.environment)
    privacy.notice_headers(options.traffic.headers if options.traffic else {})
    command = privacy.command(options.command)
    manifest = new_manifest(shlex.join(command), repeating_run(options, allocators, privacy))
    path = options.out or fresh_folder(process_name(options.command, program_path))
    policy = StopPolicy(
        iterations=options.iterations,
        seconds=options.duration_seconds,
        new_stopper=options.new_stopper,
    )
    workloads = (CommandWorkload(options, allocator, privacy) for allocator in allocators)
    return record_run(workloads, policy, path, manifest, listener)


def _open(pid: int, keeps_private: bool) -> WatchedProcess:
    try:
        return WatchedProcess(pid, Privacy(keeps_private, {}))
    except PermissionError as error:
        raise UsageError(reading_refusal(pid)) from error
    except OSError as error:
        raise UsageError(f"Process {pid} has just ended. Give one that is running.") from error


def _attach_probe(options: AttachOptions, listener: Listener) -> Outcome:
    if options.memray:
        raise UsageError("Give either --probe or --memray. The probe takes stacks of its own.")
    pid = find_process(options.pid)
    with contextlib.closing(Entrance(pid)) as entrance:
        workload = EnteredWorkload(entrance, options.keeps_private, listener.on_remark)
        manifest = new_manifest(shlex.join(workload.command), repeating_attach(options, pid))
        path = options.out or fresh_folder(workload.name)
        policy = StopPolicy(seconds=options.duration_seconds)
        return record_run([workload], policy, path, manifest, listener)


def attach(options: AttachOptions, listener: Listener | None = None) -> Outcome:
    """Raise for wrong input or refused permission before anything is written."""
    listener = listener or Listener()
    if options.probe:
        return _attach_probe(options, listener)
    root = _open(find_process(options.pid), options.keeps_private)
    with contextlib.closing(root):
        if options.memray:
            check_memray(root)
        command = shlex.join(root.recording.command)
        manifest = new_manifest(command, repeating_attach(options, root.pid))
        path = options.out or fresh_folder(root.recording.name)
        workload = AttachedWorkload(options, root, path, listener.on_remark)
        policy = StopPolicy(seconds=options.duration_seconds)
        return record_run([workload], policy, path, manifest, listener)
