"""Makes an environment for each release of a framework that the long tests and benchmarks soak."""

import fcntl
import subprocess
import sys

from toolchains import TOOLS

FOLDER = TOOLS / "frameworks"
TORCH = "torch==2.13.0"
JAX = "jax==0.10.2"
WITH_TRANSFORMERS = (TORCH, "transformers")


def python_with(*packages: str) -> str:
    """Returns an interpreter that has these packages, and no leakhunt."""
    folder = FOLDER / "+".join(packages).replace("==", "-").replace("<", "-below-")
    python = str(folder / "bin/python")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            # pip can be set up to find torch's build for CPUs, which uv does not look for.
            tool = ["pip", "--python", python, "install"]
            if TORCH not in packages:
                tool = ["uv", "pip", "install", "--python", python]
            subprocess.run([sys.executable, "-m", *tool, "-q", *packages], check=True)
            (folder / "ready").touch()
    return python
