"""Virtual environments in leakhunt's cache: requirements in, an interpreter out.

uv = Uv(base.executable)
python = provide_environment(uv, base, resolve(uv, ["numpy<2"]))
"""

import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.interpreter import Interpreter
from leakhunt._internal.paths import user_cache
from leakhunt._internal.workflows.loading.uv import BARE_OUTPUT, Uv, without_credentials

_FINISHED = "leakhunt-finished"
_EXACT = re.compile(r"([\w.-]+)==([^\s;]+)")


def versions_in(pins: Sequence[str]) -> dict[str, str]:
    """Leaves out what comes from a path or a URL."""
    return {match[1]: match[2] for match in map(_EXACT.match, pins) if match}


def resolve(
    uv: Uv,
    requirements: Sequence[str],
    constraints: Sequence[str] = (),
    preferred: Mapping[str, str] | None = None,
) -> list[str]:
    """A line for each package. It keeps its `preferred` version if the requirements allow."""
    with tempfile.TemporaryDirectory() as folder:
        # uv prefers what its output file already holds.
        earlier = Path(folder, "requirements.txt")
        earlier.write_text("".join(f"{name}=={each}\n" for name, each in (preferred or {}).items()))
        hushed = ["--no-emit-index-url", "--no-emit-find-links", "--no-emit-build-options"]
        command = ["pip", "compile", *BARE_OUTPUT, *hushed, "--output-file", str(earlier)]
        printed = uv.run(command, requirements, constraints)
    return [line for line in map(str.strip, printed.splitlines()) if line and line[0] != "#"]


def _folder_for(uv: Uv, base: Interpreter, pins: Sequence[str], is_compiled: bool) -> Path:
    # One version may be another build on another index, and a path depends on where we are.
    places = [without_credentials(source.location) for source in uv.sources]
    is_portable = len(versions_in(pins)) == len(pins) and all("://" in each for each in places)
    program = os.path.realpath(base.executable)
    key = (program, base.version, sorted(pins), places, is_compiled, is_portable or Path.cwd())
    return user_cache() / "environments" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]


def is_finished(python: Path) -> bool:
    return python.exists() and (python.parent.parent / _FINISHED).exists()


def provide_environment(
    uv: Uv, base: Interpreter, pins: Sequence[str], *, is_compiled: bool = False
) -> Path:
    """The interpreter of an environment that holds just `pins`, as `resolve` gives them.

    `is_compiled` writes the bytecode now, so that the first soak does not pay for it in memory.
    """
    folder = _folder_for(uv, base, pins, is_compiled)
    python = folder / "bin/python"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder.with_suffix(".lock"), os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder.parent}: {error.strerror}. Set LEAKHUNT_CACHE to a folder "
            "of your own."
        ) from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Its scripts name it, so it cannot be built elsewhere and renamed. A mark says it is whole.
        is_whole = is_finished(python)
        if not is_whole:
            shutil.rmtree(folder, ignore_errors=True)
            uv.run(["venv", "--no-project", str(folder)], held_lock=lock)
        # What comes from a path may have changed since, and uv can tell.
        if not is_whole or len(versions_in(pins)) < len(pins):
            install = ["pip", "install", "--no-deps", *["--compile-bytecode"] * is_compiled, "-r"]
            uv.run(install, pins, python=str(python), held_lock=lock)
        (folder / _FINISHED).touch()
    finally:
        os.close(lock)
    return python
