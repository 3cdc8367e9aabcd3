"""Starts services for `attach --probe` and `monitor`, and looks at them from outside."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

from places import PROGRAMS

LEAKHUNT = str(Path(sys.executable).with_name("leakhunt"))
LOOP = PROGRAMS / "live_loop.py"


@contextlib.contextmanager
def started(*command, **how):
    command = list(map(str, command))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **how) as process:
        try:
            assert process.stdout.readline() == "up\n"
            yield process
        finally:
            process.kill()


def leakhunt(*arguments):
    command = [LEAKHUNT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


def attach(process, out, seconds):
    return leakhunt("attach", process.pid, "--probe", f"--duration={seconds}s", "--out", out)


def first_run(folder):
    return json.loads(leakhunt("report", folder, "--format=json").stdout)["runs"][0]


def has_watcher(process):
    names = []
    for each in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(each.read_text())
    return "leakhunt\n" in names


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def line_of(remark):
    lines = LOOP.read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(remark))


def compiled(folder, *flags, name="live_registers.c"):
    source = PROGRAMS / name
    subprocess.run(["cc", "-O2", "-pthread", *flags, source, "-o", folder / "program"], check=True)
    return folder / "program"
