"""Runs the probe's own sources under the sanitizers, against a model of what they should count."""

import argparse
import itertools
import mmap
import os
import platform
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from build_probe import ROOT, compile_probe

SANITIZERS = {"address": "address,undefined,bounds-strict", "thread": "thread"}
ALLOCATORS = ("glibc", "jemalloc", "mimalloc")

_MODEL = ROOT / "tests/process/probe/model"
_OPTIONS = {
    # Freed addresses must soon come round again, as they do under a real allocator.
    "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=0:thread_local_quarantine_size_kb=0",
    "TSAN_OPTIONS": "halt_on_error=1",
}
_PATIENCE_SECONDS = 900


class Tally(NamedTuple):
    calls: int
    failed_calls: int
    samples_taken: int
    samples_dropped: int


def build(folder: Path, sanitizer: str) -> None:
    checks = [f"-fsanitize={SANITIZERS[sanitizer]}", "-fno-sanitize-recover=all"]
    wraps = "-Wl,-Bsymbolic,--wrap=dlsym,--wrap=reserve_table"
    # The thread sanitizer ignores fences, and says so. What they order is atomic anyway.
    probe_flags = [*checks, "-O1", "-g1", "-Wno-tsan", wraps, str(_MODEL / "separate_tables.c")]
    compile_probe(folder / "probe.so", probe_flags)
    flags = [*checks, "-O1", "-g1", "-Wall", "-Werror", "-D_GNU_SOURCE", "-pthread"]
    # A library apart, since the probe takes all calls from its allocator's code as the allocator's.
    backing = folder / "backing.so"
    subprocess.run(
        ["cc", *flags, "-shared", "-fPIC", _MODEL / "backing.c", "-o", backing, "-ldl"], check=True
    )
    flags += ["-std=gnu++17", "-Wno-ignored-attributes", f"-I{ROOT}/allocators/probe"]
    sources = sorted(_MODEL.glob("*.cpp"))
    subprocess.run(["c++", *flags, *sources, backing, "-o", folder / "model", "-ldl"], check=True)


def _without_address_randomness() -> list[str]:
    """gcc's sanitizers fail at random where the kernel has more than 28 bits of it."""
    prefix = ["setarch", platform.machine(), "-R"]
    is_allowed = subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0
    return prefix if is_allowed else []


def check(folder: Path, allocator: str, seed: int, calls: int, fills_tables: bool) -> Tally:
    arguments = [allocator, str(seed), str(calls), *["full"] * fills_tables]
    with tempfile.TemporaryDirectory() as spool:
        Path(spool, "board").write_bytes(bytes(mmap.PAGESIZE))  # a policy with every switch off
        done = subprocess.run(
            [*_without_address_randomness(), folder / "model", folder / "probe.so", *arguments],
            env=os.environ | _OPTIONS | {"LEAKHUNT_SPOOL": spool},
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    if done.returncode or done.stderr:
        raise AssertionError(f"{' '.join(arguments)}: status {done.returncode}\n{done.stderr}")
    return Tally(*map(int, done.stdout.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="for each sanitizer and allocator")
    parser.add_argument("--calls", type=int, default=500_000, help="for each seed")
    options = parser.parse_args()
    for sanitizer, checks in SANITIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            build(Path(folder), sanitizer)
            began = time.monotonic()
            cases = enumerate(itertools.product(range(options.seeds), ALLOCATORS), start=1)
            tallies = [
                check(Path(folder), allocator, seed, options.calls, fills_tables=True)
                for seed, (_, allocator) in cases
            ]
        total = Tally(*map(sum, zip(*tallies, strict=True)))
        print(
            f"{checks}: no fault in {total.calls:,} calls, of which {total.failed_calls:,} failed; "
            f"{total.samples_taken:,} samples taken, {total.samples_dropped:,} dropped; "
            f"{time.monotonic() - began:.0f} s"
        )


if __name__ == "__main__":
    main()
