"""Builds the environment that puts the probe, and an allocator behind it, into a process."""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..allocators.catalogue import Allocator
from ..errors import LeakhuntError, UsageError
from ..paths import AGENT_FOLDER, bundled
from .interpreter import Interpreter

# musl's loader splits LD_PRELOAD at this, and passes over the halves, which name no library.
# To glibc's loader, and to a shell, it is a letter like any other.
_SEPARATOR_TO_MUSL = "\f"
PROBE_LIBRARY = bundled("allocators/build/libleakhunt-probe.so")
AGENT_BOOT = AGENT_FOLDER / "boot.py"

# The loader splits LD_PRELOAD at spaces and colons, expands $LIB, and has no way to quote them.
_SPECIAL = re.compile(r"[\s:$]")


def _hide_from_musl(preload: str, own_count: int, spool: Path) -> str:
    """Give the first `own_count` libraries of LD_PRELOAD names that only glibc can follow."""
    if not any(Path("/lib").glob("ld-musl-*")) or _SPECIAL.search(str(spool)):
        return preload
    entries = preload.split(" ", own_count)
    for at, library in enumerate(map(Path, entries[:own_count])):
        link = spool / f"glibc{_SEPARATOR_TO_MUSL}only-{at}"
        link.symlink_to(library.absolute().parent)  # it may need libraries that lie beside it
        entries[at] = str(link / library.name)
    return " ".join(entries)


@functools.cache
def _plain_folder() -> Path:
    """Make a folder for links, since TMPDIR has put the spool where LD_PRELOAD cannot name it."""
    for parent in ("/dev/shm", "/tmp", "/var/tmp"):
        with contextlib.suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="leakhunt-links-", dir=parent))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            folder.chmod(0o711)  # a command's workers may drop to another user
            return folder
    raise UsageError(
        "TMPDIR has a space, a colon or a $, which LD_PRELOAD cannot hold. Choose a plainer one."
    )


def _preloadable(library: Path, spool: Path) -> str:
    if not _SPECIAL.search(str(library)):
        return str(library)
    links = _plain_folder() if _SPECIAL.search(str(spool)) else spool
    link = links / f"link-{hashlib.sha256(os.fsencode(library)).hexdigest()[:16]}"
    name = _SPECIAL.sub("_", library.name)
    with contextlib.suppress(FileExistsError):
        if name == library.name:
            link.symlink_to(library.parent)  # it may need libraries that lie beside it
        else:
            link.mkdir()
            (link / name).symlink_to(library)
    return str(link / name)


def preload_environment(
    allocator: Allocator, given: Mapping[str, str], spool: Path, is_probed: bool = True
) -> dict[str, str]:
    if not PROBE_LIBRARY.is_file():
        raise LeakhuntError(f"{PROBE_LIBRARY} is missing. Reinstall leakhunt to build it.")
    environment = {**os.environ, **given, **allocator.environment}
    libraries = filter(None, (PROBE_LIBRARY if is_probed else None, allocator.library))
    ours = [_preloadable(each, spool) for each in libraries]
    # The user's own preloads stay, behind the allocator.
    preload = " ".join([*ours, environment.get("LD_PRELOAD", "")]).strip()
    environment["LD_PRELOAD"] = _hide_from_musl(preload, len(ours), spool)
    if is_probed:
        environment |= {"LEAKHUNT_SPOOL": str(spool), "LEAKHUNT_GUEST_AGENT": str(AGENT_BOOT)}
    # onnxruntime's upload queue would be part of the measurement.
    environment.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return environment


def agent_command(interpreter: Interpreter, module: str, argument: str) -> list[str]:
    return [interpreter.executable, str(AGENT_BOOT), module, argument]
