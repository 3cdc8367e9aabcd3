"""Asks an interpreter what it is, and refuses one that the probe cannot measure."""

import json
import os
import shutil
import subprocess
import sys

import msgspec

from ..errors import UsageError
from .programs import find_obstacle

OLDEST, NEWEST = (3, 10), (3, 15)

_PATIENCE_SECONDS = 60
# Written for any Python, so that an old one can say how old it is.
_QUESTION = """
import sys
sys.path = [folder for folder in sys.path if folder]  # no file of the user's may shadow json
import json, os, sysconfig
packages = {}
for folder in reversed(sys.path):
    for name in os.listdir(folder) if os.path.isdir(folder) else []:
        if name.endswith(".dist-info") and "-" in name[:-10]:
            packages.update([name[:-10].split("-", 1)])
print("\\n" + json.dumps({
    "executable": sys.executable,
    "version": list(sys.version_info[:3]),
    "implementation": getattr(sys, "implementation", sys).name if sys.version_info[0] > 2 else "",
    "is_unusual_build": bool(sysconfig.get_config_var("Py_GIL_DISABLED")
                             or hasattr(sys, "gettotalrefcount") or sys.maxsize < 2**32),
    "is_glibc": "CS_GNU_LIBC_VERSION" in os.confstr_names
                and "musl" not in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""),
    "standard_library": os.path.dirname(os.__file__),
    "packages": packages,
}))
"""


class Interpreter(msgspec.Struct, frozen=True):
    executable: str  # with any shim or wrapper script seen through
    version: tuple[int, int, int]
    implementation: str
    is_unusual_build: bool
    is_glibc: bool
    standard_library: str
    packages: dict[str, str]

    @property
    def version_text(self) -> str:
        return ".".join(map(str, self.version))


def _locate(python: str) -> str:
    python = os.path.expanduser(python)
    if os.path.isdir(python):
        python = os.path.join(python, "bin", "python")  # a virtual environment
    if found := shutil.which(python):
        return found
    raise UsageError(f"There is no interpreter at {python}. Give --python the path of one.")


def _refuse_if_closed_to_probe(path: str) -> None:
    if obstacle := find_obstacle(path):
        raise UsageError(f"{path} {obstacle.cause}. Choose another interpreter with --python.")


def find_interpreter(python: str | None) -> Interpreter:
    path = os.path.abspath(_locate(python or sys.executable))
    try:
        done = subprocess.run(
            [path, "-c", _QUESTION],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
            check=True,
        )
        # Its paths may hold bytes that are not text, which msgspec's own parser refuses.
        found = msgspec.convert(json.loads(done.stdout.splitlines()[-1]), Interpreter)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError) as error:
        _refuse_if_closed_to_probe(path)
        raise UsageError(
            f"{path} did not answer as a Python interpreter. Check that `{path} -c pass` works."
        ) from error
    supported = "leakhunt soaks CPython {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if found.implementation not in ("cpython", ""):  # Python 2 does not say
        problem = f"is {found.implementation}"
    elif not OLDEST <= found.version[:2] <= NEWEST:
        problem = f"is Python {found.version_text}"
    elif found.is_unusual_build:
        problem = "is a free-threaded, debug or 32-bit build"
        supported += " in its ordinary 64-bit build"
    elif not found.is_glibc:
        problem = "is not built on glibc"
        supported += " on glibc"
    else:
        _refuse_if_closed_to_probe(found.executable)  # and not `path`, which may only launch it
        return found
    raise UsageError(f"{path} {problem}, and {supported}. Choose another with --python.")
