"""Locates leakhunt's own files."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
AGENT_FOLDER = PACKAGE / "_internal/agent"
# What cloudpickle gives as the file of a function that it sends whole, as from a user's script.
PICKLED_CODE_FILE = "<dynamic-code>"


def bundled(relative_path: str) -> Path:
    """Locate a file of the project's root, which a wheel carries inside the package."""
    in_wheel = PACKAGE / "_bundled"
    return (in_wheel if in_wheel.is_dir() else PACKAGE.parent) / relative_path


def user_cache() -> Path:
    if chosen := os.environ.get("LEAKHUNT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "leakhunt"
