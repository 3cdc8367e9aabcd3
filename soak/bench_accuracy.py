"""Gates seeded scenarios for real, at the default length, and counts the right answers.

Even seeds leak, and odd ones do not. Each miss is printed as it comes.
"""

import array
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import click
import msgspec
from accuracy_score import Grade, Tally, Truth, failed, grade, score
from fault_library import build_faults
from generated_parts import CAP_SECONDS
from generated_scenarios import SHAPES, Generated, generate

import leakhunt

_PATIENCE_SECONDS = 3 * CAP_SECONDS
# About what an iteration costs in CPU time, with the probe and any driver of requests.
_LOOP_CPU_SECONDS, _THREADED_CPU_SECONDS, _SERVED_CPU_SECONDS = 25e-6, 100e-6, 1e-3
# The rest is left for starting and judging, which come in bursts.
_BUSY_CORES_SHARE = 0.4


def _arguments(scenario: Generated, script: Path, port: int) -> list[str]:
    common = ["--json", "--allocator", scenario.allocator, "--out", str(script.with_suffix(""))]
    if not scenario.is_command:
        threads = scenario.pace.threads
        return ["gate", str(script), *common, *["--threads", str(threads)] * (threads > 1)]
    command = ["--", sys.executable, str(script), str(port)]
    if not scenario.inputs:
        return ["run", *common, *command]
    inputs = script.with_suffix(".jsonl")
    inputs.write_text("".join(f"{json.dumps(each)}\n" for each in scenario.inputs))
    return ["gate", *common, "--url", f"http://127.0.0.1:{port}/", "--input", str(inputs), *command]


def _run(scenario: Generated, script: Path, library: Path) -> tuple[str, str]:
    """Run leakhunt as a user would, and return its standard output and error."""
    with (
        tempfile.TemporaryDirectory(prefix="scenario-", dir="/dev/shm") as shm_folder,
        socket.socket() as reservation,
    ):
        # While this is bound and does not listen, only the server can take the port.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        arguments = _arguments(scenario, script, reservation.getsockname()[1])
        with subprocess.Popen(
            [sys.executable, "-m", "leakhunt", *arguments],
            env=os.environ | {"FAULT_LIBRARY": str(library), "SHM_FOLDER": shm_folder},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                return process.communicate(timeout=_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                return "", f"It had not ended after {_PATIENCE_SECONDS} seconds."


def soak(scenario: Generated, folder: Path, library: Path, keeps: bool) -> Grade:
    script = folder / f"seed_{scenario.seed}.py"
    script.write_text(scenario.source)
    tally_file = script.with_suffix(".tally")
    tally_file.write_bytes(b"")
    shutil.rmtree(script.with_suffix(""), ignore_errors=True)
    output, errors = _run(scenario, script, library)
    truth = Truth(scenario, Tally(*array.array("q", tally_file.read_bytes())))
    script.with_suffix(".json").write_bytes(msgspec.json.encode(truth))
    if not keeps:
        shutil.rmtree(script.with_suffix(""), ignore_errors=True)
    return grade(truth, json.loads(output)) if output else failed(truth, errors[-300:])


def _rescore(truth_file: Path, truth: Truth) -> Grade:
    try:
        return grade(truth, leakhunt.load(truth_file.with_suffix("")).to_dict())
    except leakhunt.LeakhuntError as error:
        return failed(truth, str(error))


def _cores(scenario: Generated) -> float:
    loop_seconds = _THREADED_CPU_SECONDS if scenario.pace.threads > 1 else _LOOP_CPU_SECONDS
    cpu_seconds = _SERVED_CPU_SECONDS if scenario.is_command else loop_seconds
    return cpu_seconds / scenario.pace.iteration_seconds


def _soak_all(
    scenarios: list[Generated], jobs: int, soak_one: Callable[[Generated], Grade]
) -> Iterator[Grade]:
    """Soak several at once, holding back those that the cores could not keep up with."""
    most_cores = _BUSY_CORES_SHARE * len(os.sched_getaffinity(0))
    waiting = list(scenarios)
    running: dict[Future[Grade], float] = {}
    with ThreadPoolExecutor(jobs) as pool:
        while waiting or running:
            free_cores = most_cores - sum(running.values())
            fitting = (each for each in waiting if not running or _cores(each) <= free_cores)
            if len(running) < jobs and (scenario := next(fitting, None)):
                waiting.remove(scenario)
                running[pool.submit(soak_one, scenario)] = _cores(scenario)
            # Starts are a second apart, since each takes about that long of a core.
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                del running[future]
                yield future.result()


def _report(grades: Iterator[Grade], shows_all: bool) -> None:
    seen = []
    try:
        for each in grades:
            seen.append(each)
            if each.faults or shows_all:
                click.echo(str(each))
    finally:
        click.echo(f"\n{score(seen)}")


@click.command(help=__doc__)
@click.option("--first-seed", default=0)
@click.option("--count", default=600, help="How many scenarios, of both sorts together.")
@click.option("--seed", "seeds", type=int, multiple=True, help="Only this seed. May be repeated.")
@click.option("--only", type=click.Choice(SHAPES), help="Skip the seeds that lack this shape.")
@click.option("--jobs", default=8, type=click.IntRange(1), help="The most soaks at once.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep scenarios and runs here.")
@click.option(
    "--rescore",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Judge the runs that were kept here again, and run nothing.",
)
@click.option("--verbose", is_flag=True, help="Print the right answers too.")
def main(
    first_seed: int,
    count: int,
    seeds: tuple[int, ...],
    only: str | None,
    jobs: int,
    keep: Path | None,
    rescore: Path | None,
    verbose: bool,
) -> None:
    def is_wanted(scenario: Generated) -> bool:
        return (not only or only in scenario.shapes) and (not seeds or scenario.seed in seeds)

    if rescore:
        truths = [
            (file, msgspec.json.decode(file.read_bytes(), type=Truth))
            for file in sorted(rescore.glob("seed_*.json"))
        ]
        _report((_rescore(*each) for each in truths if is_wanted(each[1].scenario)), verbose)
        return
    drawn = map(generate, dict.fromkeys(seeds) or itertools.count(first_seed))
    scenarios = list(itertools.islice(filter(is_wanted, drawn), count))
    with tempfile.TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        soak_one = partial(soak, folder=folder, library=build_faults(folder), keeps=bool(keep))
        _report(_soak_all(scenarios, jobs, soak_one), verbose)


if __name__ == "__main__":
    main()
