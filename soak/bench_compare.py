"""How often `compare`, with its default options, is wrong about an onnxruntime pipeline.

The pipeline is compared with itself, and with a twin whose inference takes a tenth longer.
"""

import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click

from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.judge.comparison import title_of
from leakhunt._internal.options.compare import CompareOptions, Settings
from leakhunt._internal.paths import bundled
from leakhunt._internal.workflows.comparison.compare import compare
from leakhunt._internal.workflows.starting.demo import find_model
from leakhunt._internal.workflows.starting.small_model import write_small_model

SCENARIO = bundled("scenarios/text_embedding.py")
# It spins for a share of the CPU time that each inference took, which holds at any clock speed.
# Both sides run it, one with no share, so that reading the clocks is not part of the slowdown.
_TWIN = """
import os, sys, time
sys.path.insert(0, {folder!r})
import text_embedding
from text_embedding import setup, preprocess, postprocess

EXTRA_SHARE = float(os.environ.get("EXTRA_SHARE", 0))

def infer(state, feed):
    began = time.thread_time()
    vectors = text_embedding.infer(state, feed)
    until = EXTRA_SHARE * (time.thread_time() - began) + time.perf_counter()
    while time.perf_counter() < until:
        pass
    return vectors
"""


def _series(label: str, runs: int, options: CompareOptions) -> None:
    verdicts: Counter[str] = Counter()
    seconds, changes = [], []
    for number in range(1, runs + 1):
        with tempfile.TemporaryDirectory() as out:
            began = time.monotonic()
            result = compare(replace(options, out=Path(out)))
            seconds.append(time.monotonic() - began)
        if result.exit_status in (ExitStatus.WORKLOAD_FAILED, ExitStatus.INTERRUPTED):
            raise click.ClickException(result.summary)
        infer = next(each for each in result.metrics if each.stage == "infer")
        changes.append((infer.new or 0) / (infer.base or 1) - 1)
        unlike = [f"{title_of(m)} {m.outcome}" for m in result.metrics if m.outcome != "same"]
        verdicts[f"{result.verdict} with infer {infer.outcome}" if unlike else "all the same"] += 1
        click.echo(
            f"  {number:2} {result.verdict:12} infer {changes[-1]:+.1%}, "
            f"{len(result.base.processes)} pairs, {seconds[-1]:.0f} s  {', '.join(unlike)}"
        )
    if runs:
        click.echo(
            f"{label}: {dict(verdicts)}; infer {min(changes):+.1%} to {max(changes):+.1%}; "
            f"median {statistics.median(seconds):.0f} s, longest {max(seconds):.0f} s"
        )


@click.command(help=__doc__)
@click.option("--same", "same_runs", default=40, help="Comparisons with itself.")
@click.option("--slower", "slower_runs", default=10, help="Comparisons with the slower twin.")
@click.option("--minilm", is_flag=True, help="Use MiniLM in place of the small generated model.")
def main(same_runs: int, slower_runs: int, minilm: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = find_model(click.echo) if minilm else write_small_model(Path(scratch, "model"))
        settings = Settings(environment={"EMBEDDING_MODEL": str(model)})
        twin = Path(scratch, "twin.py")
        twin.write_text(_TWIN.format(folder=str(SCENARIO.parent)))
        slower = Settings(environment={"EXTRA_SHARE": "0.1"})
        options = CompareOptions(base=str(twin), settings=settings, new_settings=slower)
        _series("10% slower", slower_runs, options)
        options = CompareOptions(base=str(SCENARIO), new=str(SCENARIO), settings=settings)
        _series("With itself", same_runs, options)


if __name__ == "__main__":
    main()
