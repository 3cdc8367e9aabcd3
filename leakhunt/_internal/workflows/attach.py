"""An attachment: a process that is already running, watched from outside into a run folder."""

import contextlib
import shlex

from ..errors import UsageError
from ..options.soak import AttachOptions, repeating_attach
from ..privacy.stored import Privacy
from ..session.listener import Listener
from ..session.session import StopPolicy
from ..sources.outside.access import find_process, reading_refusal
from ..sources.outside.memray import check_memray
from ..sources.outside.watched import WatchedProcess
from ..workloads.attached import AttachedWorkload
from .outcome import Outcome, fresh_folder, new_manifest, record_run


def _open(pid: int, keeps_private: bool) -> WatchedProcess:
    try:
        return WatchedProcess(pid, Privacy(keeps_private, {}))
    except PermissionError as error:
        raise UsageError(reading_refusal(pid)) from error
    except OSError as error:
        raise UsageError(f"Process {pid} has just ended. Give one that is running.") from error


def attach(options: AttachOptions, listener: Listener | None = None) -> Outcome:
    """Raise for wrong input or refused permission before anything is written."""
    listener = listener or Listener()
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
