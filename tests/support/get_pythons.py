"""Links each supported CPython into .tools/, fetching those that this machine lacks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def link_for(version):
    return TOOLS / f"python{version}"


def _installed(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    name = f"python{version}"
    for candidate in (*pyenv.glob(f"versions/{version}.*/bin/{name}"), shutil.which(name)):
        works = [candidate, "-c", "import ctypes"]
        if candidate and not subprocess.run(works, capture_output=True, check=False).returncode:
            return Path(candidate)
    return None


def _fetch(version):
    folder = TOOLS / f"cpython-{version}"
    installer = Path(__file__).with_name("conda_forge.py")
    subprocess.run([sys.executable, installer, folder, f"python={version}"], check=True)
    return folder / f"bin/python{version}"


if __name__ == "__main__":
    TOOLS.mkdir(exist_ok=True)
    for each in VERSIONS:
        if not link_for(each).exists():
            link_for(each).unlink(missing_ok=True)
            link_for(each).symlink_to(_installed(each) or _fetch(each))
