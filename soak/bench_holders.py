"""The memory and the time that the search for holders takes, in large heaps of each shape."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import large_heaps
import psutil

from leakhunt._internal.model.units import format_size
from leakhunt._internal.sources.procfs import unreclaimable_share_bytes

_POLL_SECONDS = 0.02
_DEADLINE_SECONDS = 600


class Measurement(NamedTuple):
    before_bytes: int  # the PSS of the program's processes, less files, when the leaking ended
    added_bytes: int  # the most that it rose by after that, as seen from outside
    result: dict[str, Any]


def _pss_bytes(pids: set[int]) -> int:
    return sum(unreclaimable_share_bytes(pid) or 0 for pid in pids)


def measure(
    folder: Path,
    shape: str,
    objects: int,
    workers: int = 0,
    python: str = sys.executable,
    options: Sequence[str] = (),
) -> Measurement:
    """Run `large_heaps` under `leakhunt run`, and watch its memory through the search."""
    command = [sys.executable, "-m", "leakhunt", "run", "--json", "--out", str(folder / "out")]
    command += [*options, "--", python, large_heaps.__file__, shape, str(objects), str(workers)]
    deadline = time.monotonic() + _DEADLINE_SECONDS
    with subprocess.Popen([*command, str(folder)], stdout=subprocess.DEVNULL) as supervisor:
        try:

            def is_running() -> bool:
                time.sleep(_POLL_SECONDS)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{shape} took over {_DEADLINE_SECONDS} s")
                return supervisor.poll() is None

            while len(list(folder.glob("ready-*"))) < max(1, workers) and is_running():
                pass
            pids = {int(path.name.partition("-")[2]) for path in folder.glob("ready-*")}
            with contextlib.suppress(psutil.Error):
                pids |= {psutil.Process(pid).ppid() for pid in pids if workers}
            before_bytes = highest_bytes = _pss_bytes(pids)
            (folder / "go").touch()
            while is_running():
                # The sum is too high if a process ends while it is taken, so it is taken twice.
                highest_bytes = max(highest_bytes, min(_pss_bytes(pids), _pss_bytes(pids)))
        finally:
            supervisor.terminate()
    result = json.loads((folder / "out/result.json").read_text())
    return Measurement(before_bytes, highest_bytes - before_bytes, result)


@click.command(help=__doc__)
@click.option("--objects", default=10_000_000, help="The size of each heap.")
@click.option("--workers", default=0, help="Fork this many workers, which share the heap.")
@click.option("--python", default=sys.executable, help="The interpreter that is searched.")
@click.argument("shapes", nargs=-1, type=click.Choice(list(large_heaps.SHAPES)))
def main(objects: int, workers: int, python: str, shapes: tuple[str, ...]) -> None:
    print("| Shape | Heap | Added, seen from outside | Added, as recorded | Time | Holder |")
    for shape in shapes or large_heaps.SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            found = measure(Path(folder), shape, objects, workers, python)
        runs = [run for run in found.result["runs"] if run["holder_search"]]
        searches = [run["holder_search"] for run in runs]
        holders = {" ".join(each["holder"]) or "none" for run in runs for each in run["findings"]}
        cells = [
            shape,
            format_size(found.before_bytes),
            format_size(found.added_bytes),
            " + ".join(format_size(each["added_bytes"]) for each in searches),
            " + ".join(f"{each['seconds']:.1f} s" for each in searches),
            ", ".join(sorted(holders) + [it["stopped_by"] for it in searches if it["stopped_by"]]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
