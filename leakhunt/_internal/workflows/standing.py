"""Says of a monitor's folder whether its service, and its judge, are still running."""

import shlex
from pathlib import Path

import psutil
from msgspec.structs import replace

from ..model.launch import Launch
from ..model.recording import Run
from ..model.units import format_moment
from ..sources import procfs
from ..store.judge_lock import has_judge

# psutil works a start time out from the time of the boot, which moves when the clock is set.
_START_TOLERANCE_SECONDS = 5.0


def is_same_service(launch: Launch, pid: int) -> bool:
    try:
        started_at = psutil.Process(pid).create_time()
    except psutil.Error:
        return False
    is_same = (
        launch.service and abs(started_at - launch.service.started_at) < _START_TOLERANCE_SECONDS
    )
    return bool(is_same and procfs.is_alive(pid))


def with_present_standing(folder: Path, run: Run) -> Run:
    """Only a judge that outlives its service can store how that ended."""
    launch = next((each for each in run.manifest.launches if each.service), None)
    if not (launch and launch.service) or launch.status == "completed":
        return run
    saved = format_moment(launch.service.saved_at)
    launch.status, launch.stop_reason = "running", "the service is still running"
    if has_judge(folder):
        note = f"The service is still running. This is the answer as of {saved}."
    elif is_same_service(launch, launch.pid):
        restart = shlex.join(
            ["leakhunt", "monitor", "--out", str(folder), "--pid", str(launch.pid)]
        )
        note = (
            f"The service is still running, but has had no judge since {saved}. "
            f"To start one, run: {restart}"
        )
    else:
        launch.status, launch.stop_reason = "completed", "the service and its judge have ended"
        note = f"This is the answer as of {saved}, when the judge last saved it."
    launch.notes.insert(0, note)
    ending = {"status": launch.status, "stop_reason": launch.stop_reason}
    recordings = [
        each
        if each.has_ended
        # With no status, it was killed together with its judge, as a container is.
        else replace(each, **ending, was_killed=launch.status == "completed" and not each.status)
        for each in run.recordings
    ]
    return Run(run.manifest, recordings)
