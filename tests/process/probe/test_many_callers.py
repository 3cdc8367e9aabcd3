"""A program with more callers than a window has stacks to give."""

import subprocess
from pathlib import Path

from passive_probe import run_probed

SOURCE = Path(__file__).parents[2] / "programs/many_callers.c"


def test_thousands_of_small_callers_do_not_starve_a_large_leak_of_stacks(tmp_path):
    program = tmp_path / "many_callers"
    subprocess.run(["cc", "-D_GNU_SOURCE", SOURCE, "-o", program, "-ldl"], check=True)
    with run_probed([program]) as (_, root):
        sizes = root.tables.live_samples()["bytes"].tolist()
    assert min(sizes.count(8000 + caller) for caller in range(8)) > 300  # of 400
