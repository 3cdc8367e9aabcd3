"""A program with more callers than a window has stacks to give."""

import subprocess
import time
from pathlib import Path

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch.target import Target

SOURCE = Path(__file__).parents[2] / "programs/many_callers.c"


def test_thousands_of_small_callers_do_not_starve_a_large_leak_of_stacks(tmp_path):
    program = tmp_path / "many_callers"
    subprocess.run(["cc", "-D_GNU_SOURCE", SOURCE, "-o", program, "-ldl"], check=True)
    with Target(find_allocator("system"), {}) as target:
        target.start([str(program)])
        deadline = time.monotonic() + 60
        while target.exit_code is None and time.monotonic() < deadline:
            target.follow(0.02)
        target.follow(0.02)
        sizes = target.probed.tables.live_samples()["bytes"].tolist()
    assert min(sizes.count(8000 + caller) for caller in range(8)) > 300  # of 400
