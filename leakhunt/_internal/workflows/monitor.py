"""Leaves the probe in a service for weeks, with a judge beside it. The service comes first."""

import contextlib
import logging.handlers
import os
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from ..allocators.catalogue import SYSTEM, find_allocator
from ..errors import LeakhuntError, UsageError, refusing_os_errors
from ..launch.live.entry import Entrance
from ..launch.live.spools import ForeignFolder, spool_of
from ..launch.preload import preload_environment
from ..launch.programs import find_obstacle
from ..model.recording import Run
from ..options.soak import MonitorOptions
from ..privacy.commands import process_name
from ..session.listener import Listener, Progress
from ..session.session import StopPolicy
from ..session.verdicts import judged
from ..sources import procfs
from ..sources.outside.access import find_process
from ..store import folder as names
from ..store.folder import is_run_folder, load_run
from ..store.judge_lock import has_judge, lock_folder, write_own_pid
from ..workloads.monitored import MonitoredWorkload
from .outcome import Outcome, fresh_folder, new_manifest, open_run, record_run
from .run import find_program
from .standing import is_same_service

# Takes the judge's listener, and yields the one to judge with, which may serve metrics.
Serving = Callable[[Listener], contextlib.AbstractContextManager[Listener]]

_EARLIER, _MOST_EARLIER = "earlier", 5
# The judge of a service that has just been restarted may still be writing its last report.
_HANDOVER_SECONDS = 10.0
_MOST_LOG_BYTES = 256 << 10
_READY = b"\0"
_INSPECTION_SECONDS = 300.0
_POLL_SECONDS = 0.1


def _set_earlier_run_aside(path: Path) -> Run | None:
    """Keep the last few, since a service that was OOM-killed is restarted into the same folder."""
    if not is_run_folder(path):
        return None
    earlier = None
    with contextlib.suppress(LeakhuntError):  # its judge may have been killed as it began
        earlier = load_run(path)
    if earlier and not any(each.service for each in earlier.manifest.launches):
        raise UsageError(f"{path} already holds a run. Choose another --out, or remove it.")
    kept = path / _EARLIER / time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir(parents=True)
    for name in (names.PROCESSES, names.RESULT, names.REPORT, names.MANIFEST):
        with contextlib.suppress(FileNotFoundError):
            (path / name).rename(kept / name)
    for oldest in sorted(kept.parent.iterdir())[:-_MOST_EARLIER]:
        shutil.rmtree(oldest, ignore_errors=True)
    return earlier


def _record(workload: MonitoredWorkload, path: Path, listener: Listener) -> Outcome:
    command = shlex.join(workload.command)
    manifest = new_manifest(command, ["leakhunt", "monitor", "--", *workload.command])
    (path / names.INSPECTION_REQUEST).unlink(missing_ok=True)
    return record_run([workload], StopPolicy(), path, manifest, listener)


# ---- A process that is already running


@contextlib.contextmanager
def _way_into(pid: int) -> Iterator[ForeignFolder | Entrance]:
    if not (inner := spool_of(pid)):
        with contextlib.closing(Entrance(pid)) as entrance:
            yield entrance
        return
    with refusing_os_errors(f"Cannot open {inner.parent}", "Run it as the service's own user."):
        spool = ForeignFolder(pid, inner)
    with contextlib.closing(spool):
        with refusing_os_errors(f"Cannot open {inner.parent}", "Restart the service."):
            is_free = spool.lock()
        if not is_free:
            raise UsageError(
                f"Process {pid} has a judge already, whose pid is in its folder's "
                f"{names.MONITOR_PID}. If that one hangs, kill it first."
            )
        yield spool


def monitor_process(options: MonitorOptions, listener: Listener) -> Outcome:
    """Be the judge of a running process, until that ends or this is interrupted."""
    assert options.pid is not None
    pid = find_process(options.pid)
    with _way_into(pid) as way_in, contextlib.ExitStack() as cleanup:
        path = options.out or fresh_folder(procfs.read_text(f"/proc/{pid}/comm").strip())
        with refusing_os_errors(f"Cannot use {path}", "Choose another --out."):
            if (lock := lock_folder(path, _POLL_SECONDS)) is None:
                raise UsageError(f"Another monitor is writing to {path}. Choose another --out.")
            cleanup.callback(os.close, lock)
            earlier = _set_earlier_run_aside(path)
        write_own_pid(lock)
        workload = MonitoredWorkload(pid, way_in, path, listener, options.keeps_private)
        for launch in earlier.manifest.launches if earlier else ():
            if earlier and launch.service and is_same_service(launch, pid):
                workload.take_over(launch.service.leaks, list(map(judged, earlier.recordings)))
        listener.on_remark(
            f"Monitoring process {pid}. For the answer so far, run: leakhunt report "
            f"{shlex.quote(str(path))}"
        )
        return _record(workload, path, listener)


# ---- A command


class _JudgesLog(Listener):
    """Passes remarks to the process that is to become the service, and then logs them."""

    def __init__(self, starter: int, folder: Path) -> None:
        self._starter: int | None = starter
        self._handler = logging.handlers.RotatingFileHandler(
            folder / names.MONITOR_LOG,
            "a",
            _MOST_LOG_BYTES,
            1,
            "utf-8",
            delay=True,
            errors="replace",
        )
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        logging.raiseExceptions = False  # the disk may be full

    def on_remark(self, text: str) -> None:
        if self._starter is not None:
            os.write(self._starter, os.fsencode(f"{text}\n"))
        self._handler.handle(logging.makeLogRecord({"msg": text}))

    def on_progress(self, progress: Progress) -> None:
        if self._starter is not None:
            os.write(self._starter, _READY)
            os.close(self._starter)
            self._starter = None


def _step_aside(kept_descriptors: set[int]) -> None:
    """Share no terminal, stream or socket with the service, and yield cores and memory to it."""
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept_descriptors}:
        with contextlib.suppress(OSError):
            os.close(descriptor)
    os.nice(5)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _judge_beside(
    pid: int,
    options: MonitorOptions,
    path: Path,
    spool: ForeignFolder,
    serving: Serving,
    log: Listener,
) -> None:
    with contextlib.ExitStack() as cleanup:
        listener = log
        try:
            listener = cleanup.enter_context(serving(log))
        except UsageError as error:
            log.on_remark(f"{error} The service is monitored without metrics.")
        spool.lock()
        keeps_private, command = options.keeps_private, options.command
        _record(
            MonitoredWorkload(pid, spool, path, listener, keeps_private, command), path, listener
        )


def _start_judge(
    options: MonitorOptions, path: Path, lock: int, spool: ForeignFolder, serving: Serving
) -> bytes:
    """Return all that it said until it was ready. It is no child, so the service never meets it."""
    pid, (reader, writer) = os.getpid(), os.pipe()
    if not (child := os.fork()):
        log = _JudgesLog(writer, path)
        try:
            if not os.fork():
                _step_aside({writer, lock, spool.descriptor})
                write_own_pid(lock)
                _judge_beside(pid, options, path, spool, serving, log)
        except BaseException as error:
            log.on_remark(f"The judge has stopped: {error}" if str(error) else repr(error))
        finally:
            os._exit(0)
    os.close(writer)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(child, 0)
    with open(reader, "rb") as pipe:
        return pipe.read()


def _set_up(
    options: MonitorOptions, program: str, serving: Serving, say: Callable[[str], None]
) -> dict[str, str]:
    """Start the judge, and return the service's environment."""
    path = options.out or fresh_folder(process_name(options.command, program))
    if (lock := lock_folder(path, _HANDOVER_SECONDS)) is None:
        busy, path = path, path / f"{os.uname().nodename}-{os.getpid()}"
        say(f"Another monitor is writing to {busy}, so this one uses {path}.")
        if (lock := lock_folder(path, 0)) is None:
            raise LeakhuntError(f"Another monitor is writing to {path} too.")
    _set_earlier_run_aside(path)
    spool = ForeignFolder.make(os.getpid())
    environment = preload_environment(find_allocator(SYSTEM), {}, spool.inner)
    said = _start_judge(options, path.absolute(), lock, spool, serving)
    for line in os.fsdecode(said.removesuffix(_READY)).splitlines():
        say(line)
    if not said.endswith(_READY):
        spool.remove()
        raise LeakhuntError("Its judge did not start.")
    say(f"leakhunt is monitoring this service. Run `leakhunt report {shlex.quote(str(path))}`.")
    return environment


def monitor_command(
    options: MonitorOptions, serving: Serving, say: Callable[[str], None]
) -> NoReturn:
    """Become the command. Only wrong input keeps it from running."""
    program, environment = find_program(options.command[0]), dict(os.environ)
    if obstacle := find_obstacle(program):
        say(f"{options.command[0]} {obstacle.cause}. {obstacle.remedy}")
    try:
        environment = _set_up(options, program, serving, say)
    except UsageError:
        raise
    except (LeakhuntError, OSError) as error:
        say(f"The service runs without a monitor. {error}")
    # Python changed these as it started.
    if "\0LC_CTYPE=" not in "\0" + procfs.read_text("/proc/self/environ"):
        environment.pop("LC_CTYPE", None)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with refusing_os_errors(f"Cannot run {program}", "Check its first line, and its permissions."):
        os.execve(program, list(options.command), environment)
    raise AssertionError


# ---- Holders on demand


def inspect_service(folder: Path) -> Outcome:
    """Have a monitor's judge search for what holds the growth, and return the new answer."""
    launches = load_run(folder).manifest.launches
    if not any(each.service for each in launches):
        raise UsageError(
            f"{folder} is not a monitor's folder. Other runs search for holders as they end: "
            "read it with `leakhunt report`."
        )
    request, deadline = folder / names.INSPECTION_REQUEST, time.monotonic() + _INSPECTION_SECONDS
    if has_judge(folder):
        with refusing_os_errors(f"Cannot write to {folder}", "Run it as the service's own user."):
            request.touch()
    while has_judge(folder):
        if not request.exists():
            return open_run(folder)
        if time.monotonic() > deadline:
            raise LeakhuntError(
                f"The judge has not answered, and may hang. Its pid is in {names.MONITOR_PID}: "
                "kill it, and start another with `leakhunt monitor --pid`."
            )
        time.sleep(_POLL_SECONDS)
    raise UsageError(
        f"{folder} has no judge, and only a living process can be searched. If the service is "
        "still running, start one with "
        f"`leakhunt monitor --out {shlex.quote(str(folder))} --pid PID`."
    )
