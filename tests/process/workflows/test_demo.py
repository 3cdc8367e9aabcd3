"""The demo, with the real model and with the one that stands in for it."""

import json

import pytest


def test_the_planted_leak_is_named_under_three_allocators(cli):
    done = cli("demo", "--iterations", 300, "--json")
    assert "Soaking tokenisation" in done.stderr
    assert "has been planted" in done.stderr
    runs = json.loads(done.stdout)["runs"]
    assert [run["allocator"] for run in runs] == ["system", "jemalloc", "mimalloc"]
    for run in runs:
        (finding,) = run["findings"]
        assert "the planted leak" in finding["place"]["source"]
        assert finding["per_iteration"] == pytest.approx(64, rel=0.1)


def test_without_the_model_or_the_leak_it_says_so_and_raises_no_alarm(cli, tmp_path):
    done = cli("demo", "--no-leak", "--json", HF_HOME=tmp_path / "hub", HF_HUB_OFFLINE=1)
    assert "could not be downloaded" in done.stderr
    assert json.loads(done.stdout)["verdict"] in ("clean", "bounded")
