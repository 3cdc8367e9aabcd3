"""Soaks seeded scenarios, with and without a leak, for real, and counts the right answers."""

import tempfile
from collections import Counter
from pathlib import Path

import click
from fault_library import build_faults
from generated_scenarios import Generated, generate

from leakhunt._internal.model.result import RunResult
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.workflows.soak import soak

ALLOCATORS = ("system", "jemalloc", "mimalloc", "tcmalloc")


def grade(scenario: Generated, run: RunResult) -> list[str]:
    """What went wrong, if anything."""
    leak = scenario.leak
    if run.status != "completed":
        return ["did not complete"]
    if leak is None:
        return {"leak": ["false alarm"], "inconclusive": ["undecided"]}.get(run.verdict, [])
    if run.verdict != "leak":
        return ["missed"]
    top = run.findings[0]
    # A leak on a library's own thread has no Python line.
    on_line = leak.name == "library thread" or any(
        frame.own and frame.line == scenario.leak_line for frame in top.stack
    )
    low, high = top.interval
    faults = {
        "wrong kind": top.kind != leak.kind,
        "wrong line": not on_line,
        "extra finding": len(run.findings) > 1,
        "outside interval": not low * (1 - 1e-9) <= leak.rate <= high * (1 + 1e-9),
    }
    return [fault for fault, happened in faults.items() if happened]


@click.command(help=__doc__)
@click.option("--count", default=200, help="Of each sort.")
@click.option("--first-seed", default=0)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the run folders here.")
def main(count: int, first_seed: int, keep: Path | None) -> None:
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        environment = {
            "FAULT_LIBRARY": str(build_faults(Path(scratch))),
            "OPENBLAS_NUM_THREADS": "1",
        }
        for seed in range(first_seed, first_seed + count):
            for with_leak in (False, True):
                scenario, name = (
                    generate(seed, with_leak),
                    f"{'leak' if with_leak else 'clean'}_{seed}",
                )
                (folder / f"{name}.py").write_text(scenario.source)
                options = SoakOptions(
                    scenario=str(folder / f"{name}.py"),
                    allocators=(ALLOCATORS[seed % len(ALLOCATORS)],),
                    iterations=scenario.iterations,
                    environment=environment,
                    out=folder / name,
                )
                run = soak(options).result.runs[0]
                if run.status == "interrupted":
                    raise click.Abort
                if faults := grade(scenario, run):
                    tally.update(faults)
                    truth = (
                        f"{scenario.leak.name} at {scenario.leak.rate:.4g}"
                        if scenario.leak
                        else "no leak"
                    )
                    click.echo(
                        f"{name}: {', '.join(faults)}; {truth} beside {scenario.look_alikes}. "
                        f"{run.summary}"
                    )
    found = count - tally["missed"]
    click.echo(
        f"\nWithout a leak: {tally['false alarm']} false alarms and "
        f"{tally['undecided']} inconclusive in {count}.\n"
        f"With a leak: {found} found in {count}; {tally['wrong kind']} with the wrong kind, "
        f"{tally['wrong line']} with the wrong line, {tally['extra finding']} with one too many.\n"
        f"The 95% interval held the true rate in {found - tally['outside interval']} of {found}.\n"
        f"Did not complete: {tally['did not complete']}."
    )


if __name__ == "__main__":
    main()
