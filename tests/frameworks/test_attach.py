"""`attach --probe` on the libraries of real frameworks, which many different linkers have made."""

import pytest
from framework_environments import JAX, WITH_TRANSFORMERS, python_with
from live_services import attach, first_run, started

pytestmark = pytest.mark.long

SERVICE = """
import time
{setup}
expected = work()
print("up", flush=True)
kept = []
while True:
    assert work() == expected
    kept.append(bytes(50_000))
    time.sleep(0.01)
"""
SETUPS = {
    "polars": (
        ["polars"],
        "import polars as pl; work = lambda: pl.Series(range(9999)).cast(pl.String).sort()[7]",
    ),
    "pyarrow": (
        ["pyarrow"],
        "import pyarrow as pa, pyarrow.compute as pc\n"
        "work = lambda: pc.sum(pa.array(range(9999))).as_py()",
    ),
    "jax": ([JAX], "import jax.numpy as np; work = lambda: float(np.ones(999).sum())"),
    "transformers": (
        WITH_TRANSFORMERS,
        "import torch, tokenizers; from transformers import pipeline\n"
        "work = lambda: float((torch.ones(99, 99) @ torch.ones(99, 99)).sum())",
    ),
}


@pytest.mark.parametrize("name", SETUPS)
def test_it_goes_on_computing_rightly_and_its_leak_is_named_each_time(tmp_path, name):
    packages, setup = SETUPS[name]
    (service := tmp_path / "service.py").write_text(SERVICE.format(setup=setup))
    with started(python_with(*packages), service) as process:
        for each in ("first", "second"):
            attach(process, tmp_path / each, 6)
            assert process.poll() is None
            assert "kept" in first_run(tmp_path / each)["findings"][0]["holder"][0]
