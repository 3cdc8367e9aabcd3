"""How long a live service is held up, as a thread that wakes every millisecond sees it.

The service has imported transformers, so it has many libraries and a large heap, and it leaks.
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
from bench_attach import attach_once
from framework_environments import WITH_TRANSFORMERS, python_with

_LEAKHUNT = [sys.executable, "-m", "leakhunt"]
# For each line that it reads, it prints its longest delays in milliseconds since the last.
_SERVICE = """
import heapq, select, sys, time
from transformers import pipeline
kept, delays = [], [0.0] * 10
print(flush=True)
while True:
    began = time.monotonic()
    is_asked = select.select([sys.stdin], [], [], 0.001)[0]
    kept.append([bytes(100), len(bytes(5000))])
    heapq.heappushpop(delays, time.monotonic() - began - 0.001)
    if is_asked:
        if not sys.stdin.readline():
            break
        first, tenth = max(delays) * 1e3, delays[0] * 1e3
        print(f"longest {first:.1f} ms, tenth longest {tenth:.1f} ms", flush=True)
        delays = [0.0] * 10
"""


@contextlib.contextmanager
def serving(*wrapper: str) -> Iterator[tuple[int, Callable[[], str]]]:
    """Yield its pid, and a function that asks for its delays."""
    # Its own full collections would be its longest pauses.
    program = f"import gc; gc.set_threshold(700, 10, 10**9)\n{_SERVICE}"
    command = [*wrapper, python_with(*WITH_TRANSFORMERS), "-c", program]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as service:

        def ask() -> str:
            assert service.stdin is not None
            assert service.stdout is not None
            service.stdin.write("\n")
            return service.stdout.readline().strip()

        assert service.stdout is not None
        service.stdout.readline()
        yield service.pid, ask


@click.command(help=__doc__)
@click.option("--seconds", default=30, help="For each measurement.")
def main(seconds: int) -> None:
    with serving() as (pid, ask):
        time.sleep(seconds)
        click.echo(f"bare: {ask()}")
        rounds, deadline = 0, time.monotonic() + seconds
        while time.monotonic() < deadline:
            attach_once(pid)
            rounds += 1
        click.echo(f"{rounds} rounds of attach: {ask()}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        out = str(Path(scratch, "out"))
        with serving(*_LEAKHUNT, "monitor", "--out", out, "--") as (_, ask):
            time.sleep(seconds)
            click.echo(f"monitor, as it begins to trace: {ask()}")
            time.sleep(seconds)
            click.echo(f"monitor, tracing: {ask()}")
            subprocess.run([*_LEAKHUNT, "inspect", out], capture_output=True, check=True)
            click.echo(f"inspect: {ask()}")


if __name__ == "__main__":
    main()
