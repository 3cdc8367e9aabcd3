"""`leakhunt run -- dask worker --preload leakhunt`."""

import sys

import pytest
from dask_cluster import running, scheduler, worker_command
from places import PROGRAMS

from leakhunt._internal.judge.advice import cures_for_slack
from leakhunt._internal.model.recording import Recording

CLIENT = PROGRAMS / "dask_client.py"


@pytest.mark.long
def test_the_tasks_that_leak_are_named_and_nothing_else_is(run_json, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path))
    with (
        scheduler(tmp_path / "scheduler") as address,
        running([sys.executable, CLIENT, address], tmp_path / "client"),
    ):
        options = ("--nthreads", "2", "--preload", "leakhunt")
        status, result = run_json("--iterations", "600", "--", *worker_command(address, *options))
    assert status == 0
    (leaky,) = (run for run in result["runs"] if run["counted_by"] == "marks")
    blamed = {
        each["stage"]: (each["kind"], each["place"]["file"], each["place"]["source"].split()[-1])
        for each in leaky["findings"]
    }
    assert blamed == {
        "lose": ("native", str(CLIENT), "lost"),
        "hoard": ("python", str(CLIENT), "hoarded"),
    }
    assert len(leaky["findings"]) == 2
    assert {"lose", "hoard", "tidy"} <= {each["stage"] for each in leaky["latency"]}
    others = [run for run in result["runs"] if run is not leaky]
    assert {run["verdict"] for run in others} <= {"clean", "bounded"}
    assert "results that it holds for clients" in " ".join(leaky["notes"])
    assert leaky["parent_pid"] in [run["pid"] for run in others]  # its nanny


def test_the_cure_for_slack_allows_for_what_the_nanny_sets():
    def cures(**settings):
        recording = Recording(
            allocator="system",
            pid=1,
            allocator_library="libc.so.6",
            allocator_settings=settings,
            threads={"python": 8},
            released_bytes=100,
            released_large_bytes=90,
        )
        return " ".join(cures_for_slack(recording))

    assert "MALLOC_MMAP_THRESHOLD_" in cures()
    assert cures(MALLOC_TRIM_THRESHOLD_="65536").startswith("Call malloc_trim(0)")
