"""Captures a scenario with memray, for those who want memray's own reporters."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from ..launch.interpreter import Interpreter
from ..launch.preload import agent_command
from ..paths import user_cache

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


def capture_with_memray(
    interpreter: Interpreter,
    environment: Mapping[str, str],
    scenario: tuple[str, str | None, Mapping[str, str] | None],
    iterations: range,
    capture: Path,
    patience_seconds: float,
) -> str | None:
    """Write a memray capture of the iterations, and return what went wrong, if anything."""
    # It runs under glibc, since memray misses C++ allocations under other allocators.
    orders = {
        "scenario": scenario[0],
        "path": scenario[1],
        "parameters": scenario[2],
        "first": iterations.start,
        "last": iterations.stop,
        "seconds": _TRACKED_SECONDS,
        "capture": str(capture.absolute()),
        "memray_folder": str(provide_memray(interpreter)),
    }
    try:
        done = subprocess.run(
            agent_command(interpreter, "memray_pass", json.dumps(orders)),
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=patience_seconds + _TRACKED_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        complaint = "it did not finish in time"
    else:
        complaint = f"it ended with status {done.returncode}" if done.returncode else ""
    if complaint:
        capture.unlink(missing_ok=True)
    return complaint or None
