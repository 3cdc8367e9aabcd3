"""The environment that puts the probe, and an allocator behind it, into a process."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from leakhunt._errors import LeakhuntError
from leakhunt._files import PACKAGE, bundled
from leakhunt.allocators._catalogue import Allocator

PROBE_LIBRARY = bundled("allocators/build/libleakhunt-probe.so")
AGENT_BOOT = PACKAGE / "agent/_boot.py"


def _preloadable(library: Path, spool: Path) -> str:
    """The loader splits LD_PRELOAD at spaces and colons, and has no way to quote them."""
    if not re.search(r"[\s:$]", str(library)):
        return str(library)
    link = spool / re.sub(r"[\s:$]", "_", library.name)
    link.symlink_to(library)
    return str(link)


def probe_environment(
    allocator: Allocator, given: Mapping[str, str], spool: Path
) -> tuple[dict[str, str], str]:
    """The variables, and what LD_PRELOAD would be without the probe."""
    if not PROBE_LIBRARY.is_file():
        raise LeakhuntError(f"{PROBE_LIBRARY} is missing. Reinstall leakhunt to build it.")
    environment = {**os.environ, **given, **allocator.environment}
    environment.pop("LEAKHUNT_GUEST_AGENT", None)
    # The user's own preloads stay, behind the allocator.
    preloads = [_preloadable(allocator.library, spool)] if allocator.library else []
    preload = " ".join([*preloads, environment.get("LD_PRELOAD", "")]).strip()
    environment["LD_PRELOAD"] = f"{_preloadable(PROBE_LIBRARY, spool)} {preload}"
    environment["LEAKHUNT_SPOOL"] = str(spool)
    # onnxruntime's upload queue would be part of the measurement.
    environment.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return environment, preload
