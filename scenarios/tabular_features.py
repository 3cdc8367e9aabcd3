# /// script
# requires-python = ">=3.10,<3.12"
# # NVTabular's last release sets few upper bounds, and fails with newer versions of these.
# dependencies = [
#   "nvtabular==23.8.0", "dask==2023.9.2", "distributed==2023.9.2", "npy-append-array==0.9.16",
#   "numba==0.58.1", "numpy==1.24.4", "pandas==1.5.3", "protobuf==3.20.3", "pyarrow==12.0.1",
#   "scipy==1.11.4", "setuptools==79.0.1", "tensorflow-metadata==1.14.0",
#   "dask-cuda==23.10.0",  # later ones fetch a package from NVIDIA's index as they install
# ]
# ///
"""Engineer features from Parquet with an NVTabular workflow on the CPU, a row group at a time."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import dask
import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

PARAMS: dict[str, Any] = {
    "parquet": None,  # your own file, or a folder of them, in place of generated clicks
    "rows": 2000,  # the rows in each batch of generated clicks
}

# Fitting and the generated file both stop here: enough for batches to differ, in a short setup.
FITTED_BATCHES = 16


class State(NamedTuple):
    batches: list[Any]
    workflow: Any
    scratch: tempfile.TemporaryDirectory[str]


def write_clicks(path: Path) -> Path:
    if PARAMS["rows"] < 1:
        sys.exit(f"rows is {PARAMS['rows']}. Give 1 or more.")
    generator, count = np.random.default_rng(0), PARAMS["rows"] * FITTED_BATCHES
    clicks = {
        "user": generator.zipf(1.3, count) % 10_000,
        "country": generator.choice(np.array(["br", "de", "in", "jp", "us", None]), count),
        "price": np.where(generator.random(count) < 0.05, np.nan, generator.lognormal(size=count)),
    }
    pd.DataFrame(clicks).to_parquet(path, row_group_size=PARAMS["rows"])
    return path


def features_of(table: Any, scratch: str) -> Any:
    """Texts and integers become categories, and floats are filled in and normalised."""
    categorical = list(table.select_dtypes(["integer", "category"]))
    categorical += [name for name in table if pd.api.types.infer_dtype(table[name]) == "string"]
    continuous = list(table.select_dtypes("floating"))
    # Without out_path, Categorify writes its vocabularies into the working directory.
    categories = categorical >> nvt.ops.Categorify(out_path=scratch) if categorical else None
    numbers = continuous >> nvt.ops.FillMissing() >> nvt.ops.Normalize() if continuous else None
    if categories and numbers:
        return categories + numbers
    return categories or numbers or sys.exit("The table has no column of texts or numbers.")


def setup() -> State:
    dask.config.set(scheduler="synchronous")
    warnings.filterwarnings("ignore", "Initializing an NVTabular Dataset in CPU mode")
    scratch = tempfile.TemporaryDirectory(prefix="tabular-features-")
    path = PARAMS["parquet"] or write_clicks(Path(scratch.name, "clicks.parquet"))
    try:
        files = pyarrow.dataset.dataset(path).get_fragments()
        batches = [group for file in files for group in file.split_by_row_group()]
    except (OSError, pa.ArrowInvalid) as error:
        sys.exit(f"Cannot read {path}. Give a Parquet file, or a folder of them. {error}")
    if not (batches := [batch for batch in batches if batch.count_rows()]):
        sys.exit(f"{path} has no rows.")
    sample = pa.concat_tables(batch.to_table() for batch in batches[:FITTED_BATCHES]).to_pandas()
    workflow = nvt.Workflow(features_of(sample, scratch.name))
    workflow.fit(nvt.Dataset(sample.reset_index(drop=True), cpu=True))
    return State(batches, workflow, scratch)


def preprocess(state: State, i: int) -> Any:
    table = state.batches[i % len(state.batches)].to_table()
    return nvt.Dataset(table.to_pandas().reset_index(drop=True), cpu=True)


def infer(state: State, batch: Any) -> Any:
    return state.workflow.transform(batch).to_ddf().compute()


def postprocess(state: State, features: Any) -> Any:
    return features.to_numpy(np.float32)


def teardown(state: State) -> None:
    state.scratch.cleanup()
