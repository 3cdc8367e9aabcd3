"""Captures a scenario with memray, for those who want memray's own reporters."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..errors import UsageError
from ..launch.interpreter import Interpreter
from ..launch.preload import agent_command
from ..options.soak import SoakOptions
from ..paths import user_cache
from ..store.folder import MEMRAY_CAPTURE
from .outcome import Outcome

_REQUIREMENT = "memray>=1.13"
_INSTALL_SECONDS = 600
_TRACKED_SECONDS = 20


def provide_memray(interpreter: Interpreter) -> Path:
    """Return a folder to import memray from. The target's own environment is never changed."""
    major, minor, _ = interpreter.version
    folder = user_cache() / "memray" / f"{major}.{minor}-{os.uname().machine}"
    if "memray" in interpreter.packages or folder.is_dir():
        return folder
    python = ["--python", interpreter.executable]
    if shutil.which("uv"):
        installer = ["uv", "pip", "install", *python]
    else:
        installer = [sys.executable, "-m", "pip", *python, "install"]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run(
                [*installer, "-q", "--target", f"{scratch}/packages", _REQUIREMENT],
                capture_output=True,
                timeout=_INSTALL_SECONDS,
                check=True,
            )
            Path(scratch, "packages").rename(folder)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[-200:]
        raise UsageError(
            f"--memray needs memray for Python {major}.{minor}, and fetching it failed "
            f"({said or error}). Install it in that interpreter's environment."
        ) from error
    return folder


def add_memray_capture(
    outcome: Outcome,
    options: SoakOptions,
    scenario_path: str | None,
    interpreter: Interpreter,
    say: Callable[[str], None],
) -> None:
    """Run the scenario again, and capture the stretch in which it leaked."""
    own = (run for run in outcome.result.runs if run.mode == "scenario")
    if not (completed := [run for run in own if run.status == "completed"]):
        say("No memray capture was made, since the soak did not complete.")
        return
    run = next((run for run in completed if run.findings), completed[0])
    first = max(run.warmup_iterations, run.findings[0].since_iteration if run.findings else 0)
    capture = outcome.folder / MEMRAY_CAPTURE
    say(f"Running it again under memray, from iteration {first:,}.")
    # It runs under glibc, since memray misses C++ allocations under other allocators.
    orders = {
        "scenario": options.scenario,
        "path": scenario_path,
        "parameters": options.parameters,
        "first": first,
        "last": run.iterations,
        "seconds": _TRACKED_SECONDS,
        "capture": str(capture.absolute()),
        "memray_folder": str(provide_memray(interpreter)),
    }
    try:
        done = subprocess.run(
            agent_command(interpreter, "memray_pass", json.dumps(orders)),
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **options.environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=options.stall_seconds + 2 * run.seconds + _TRACKED_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        complaint = "it did not finish in time"
    else:
        complaint = f"it ended with status {done.returncode}" if done.returncode else ""
    if complaint:
        capture.unlink(missing_ok=True)
        say(f"No memray capture was made: {complaint}.")
    else:
        say(f"Open the capture with: memray flamegraph --leaks {capture}")
