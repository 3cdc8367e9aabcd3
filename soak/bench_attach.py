"""Attaches the probe to busy, threaded servers and lets go again, round after round.

A client keeps each server busy, and fails on any request that does. Afterwards the server takes
turns with a twin that was never entered.
"""

import contextlib
import http.client
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
from bench_server import Server, serving, take_turn, warm_up
from intervals import with_interval
from real_programs import BODIES, Program, fastapi_server, jvm_server, torch_server

from leakhunt._internal.launch.live.entry import Entrance, has_active_probe
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.workloads.entered import EnteredWorkload

KINDS: dict[str, Callable[[Path], Program]] = {
    "torch": lambda _: torch_server(),
    "onnxruntime": lambda _: fastapi_server(),
    "JVM": jvm_server,
}
_ATTACHED_SECONDS = 0.05
_BARE_SECONDS = 10.0
_TURNS = 15
_CONNECTIONS = 2
_is_over = multiprocessing.Event()


def send_until_over(port: int) -> list[float]:
    """Return each request's seconds."""
    times: list[float] = []
    while not _is_over.is_set():
        began, body = time.monotonic(), json.dumps(BODIES[len(times) % len(BODIES)])
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as client:
            client.request("POST", "/embed", body, {"Content-Type": "application/json"})
            reply = client.getresponse()
            assert reply.status == 200, reply.read()
            reply.read()
        times.append(time.monotonic() - began)
    return times


def describe_load(server: Server, meanwhile: Callable[[], object]) -> str:
    _is_over.clear()
    with ProcessPoolExecutor(_CONNECTIONS, multiprocessing.get_context("fork")) as pool:
        clients = [pool.submit(send_until_over, server.port) for _ in range(_CONNECTIONS)]
        try:
            meanwhile()
        finally:
            _is_over.set()
        times = sorted(seconds for each in clients for seconds in each.result())
    median, rare = statistics.median(times), times[len(times) * 999 // 1000]
    return (
        f"{len(times):,} requests, none failed; median {median * 1e3:.1f} ms, "
        f"1 in 1,000 over {rare * 1e3:.0f} ms, longest {times[-1] * 1e3:.0f} ms"
    )


def attach_once(pid: int) -> int:
    """Return how many samples it took."""
    with contextlib.closing(Entrance(pid)) as entrance, contextlib.ExitStack() as cleanup:
        workload = EnteredWorkload(entrance, False, lambda _: None)
        workload.start(cleanup, Interruption())
        time.sleep(_ATTACHED_SECONDS)
        samples = sum(each.tables.header("samples_taken") for each in workload.members)
        workload.release()
    assert not has_active_probe(pid)
    return samples


def measure(name: str, rounds: int) -> None:
    with serving(KINDS[name], None, False) as server, serving(KINDS[name], None, False) as twin:
        warm_up(server)
        warm_up(twin)
        click.echo(f"{name}\n  before  {describe_load(server, lambda: time.sleep(_BARE_SECONDS))}")
        samples: list[int] = []
        rss_before = server.process.memory_info().rss

        def attach_again_and_again() -> None:
            samples.extend(attach_once(server.process.pid) for _ in range(rounds))

        click.echo(f"  {rounds:,} rounds  {describe_load(server, attach_again_and_again)}")
        added_mib = (server.process.memory_info().rss - rss_before) / (1 << 20)
        turns = [(take_turn(server, 1), take_turn(twin, 1)) for _ in range(_TURNS)]
        cost = with_interval([own.cpu / bare.cpu for own, bare in turns])
        click.echo(
            f"  after   {sum(samples):,} stacks taken; RSS {added_mib:+.1f} MiB; CPU time {cost} "
            "of its twin's"
        )


@click.command(help=__doc__)
@click.option("--rounds", default=1000, help="For each server.")
@click.option("--server", "names", multiple=True, type=click.Choice(list(KINDS)))
def main(rounds: int, names: tuple[str, ...]) -> None:
    for name in names or KINDS:
        measure(name, rounds)


if __name__ == "__main__":
    main()
