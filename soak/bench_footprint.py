"""The probe's memory, the run folder's size and the time to judge it, as a soak gets longer."""

import tempfile
import time
from pathlib import Path

import click
from fault_library import build_faults

from leakhunt._internal.judge.memory import split_rss
from leakhunt._internal.model.units import format_size
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.outcome import open_run
from leakhunt._internal.workflows.soak import soak
from leakhunt._internal.workflows.starting.small_model import write_small_model

WORKLOADS_FILE = str(Path(__file__).with_name("timed_workloads.py"))
_JUDGINGS = 5


def _seconds_to_judge(folder: Path) -> float:
    began = time.perf_counter()
    open_run(folder)
    return time.perf_counter() - began


@click.command(help=__doc__)
@click.option("--iterations", default=12_000, help="The shortest length.")
def main(iterations: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = {
            "FAULT_LIBRARY": str(build_faults(scratch)),
            "SMALL_MODEL": str(write_small_model(scratch / "model")),
            "WORKLOAD": "small pipeline",
            "LEAKS_BLOCKS": "1",
        }
        first: tuple[int, float] | None = None
        for length in (iterations, 10 * iterations, 100 * iterations):
            outcome = soak(
                SoakOptions(
                    scenario=WORKLOADS_FILE,
                    iterations=length,
                    environment=environment | {"ITERATIONS": str(length)},
                    out=scratch / str(length),
                )
            )
            folder_bytes = sum(path.stat().st_size for path in outcome.folder.rglob("*.*"))
            seconds = min(_seconds_to_judge(outcome.folder) for _ in range(_JUDGINGS))
            first = first or (folder_bytes, seconds)
            (recording,) = outcome.run.recordings
            # Were the probe to grow, it would show in the parts of RSS that nothing else claims.
            parts = split_rss(recording.history)
            other = parts["files"] + parts["unexplained"]
            click.echo(
                f"{length:>9,} iterations: folder {format_size(folder_bytes)} "
                f"({folder_bytes / first[0]:.2f} times), judged in {seconds * 1000:.0f} ms "
                f"({seconds / first[1]:.2f} times); probe {format_size(recording.probe_bytes)}, "
                f"other memory {format_size(other[-1] - other[len(other) // 2])} in the second half"
            )


if __name__ == "__main__":
    main()
