"""The hooks into pools, in old and new releases of each library."""

import pytest
import usual_faults as faults
from embedding_model import TOKEN_BYTES
from framework_environments import python_with

pytestmark = pytest.mark.long

COLUMN_BYTES = 10_000 * 8
RELEASES = [
    *(
        (faults.KEPT_VALUES, "onnxruntime", 20 * TOKEN_BYTES, packages)
        for packages in (
            ("onnxruntime==1.17.3", "numpy<2"),
            *((f"onnxruntime=={it}",) for it in ("1.20.1", "1.22.1", "1.23.2", "1.26.0", "1.32.0")),
        )
    ),
    *(
        (faults.ARROW_SLICES, "Arrow", COLUMN_BYTES, packages)
        for packages in (
            ("pyarrow==14.0.2", "numpy<2"),
            *((f"pyarrow=={it}", "numpy") for it in ("18.1.0", "22.0.0", "27.0.0")),
        )
    ),
    *(
        (faults.POLARS_FRAMES, "polars", COLUMN_BYTES, (f"polars=={it}",))
        for it in ("1.0.0", "1.22.0", "1.36.1", "2.2.0")
    ),
]


@pytest.mark.parametrize(
    ("fault", "pool", "block_bytes", "packages"), RELEASES, ids=[it[-1][0] for it in RELEASES]
)
def test_kept_blocks_are_counted_once_and_freed_ones_not_at_all(
    soak, tmp_path, fault, pool, block_bytes, packages
):
    python = python_with(*packages)
    run = soak(fault.source(fault.leaky, tmp_path), 1500, python=python)
    (finding,) = run.findings
    assert (finding.pool, finding.holder[0]) == (pool, "scenario.KEPT (list)")
    assert 1 <= finding.per_iteration / block_bytes < 1.08
    (counted,) = run.pools
    assert 1 <= counted.live_bytes / (1500 * block_bytes) < 1.05
    assert (run.undecided, run.notes) == ([], [])
    dropped = fault.leaky.replace("KEPT.append", "id")
    assert soak(fault.source(dropped, tmp_path), 1500, python=python).verdict in (
        "clean",
        "bounded",
    )


def test_the_probe_stays_out_of_a_release_that_it_does_not_know_and_says_so(soak, tmp_path):
    fault, python = faults.ARROW_SLICES, python_with("pyarrow==10.0.1", "numpy<2")
    run = soak(fault.source(fault.leaky, tmp_path), 3000, python=python)
    assert [(each.name, each.live_bytes) for each in run.pools] == [("Arrow", None)]
    assert any("total size is judged" in note for note in run.notes)
    assert run.verdict == "leak"
    assert all(each.retention != "lost" and "munmap" not in each.advice for each in run.findings)
