"""Finding, installing, tuning and choosing allocators."""

import platform

import pytest
from scripted import leak, record

from leakhunt._internal.allocators.catalogue import tunings
from leakhunt._internal.errors import UsageError
from leakhunt._internal.model.recording import Manifest, Run
from leakhunt._internal.verdict.run import judge_run
from leakhunt._internal.workflows.allocators import install


def test_elsewhere_install_prints_the_distributions_command(monkeypatch):
    release = {"ID": "rocky", "ID_LIKE": "rhel centos fedora"}
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: release)
    with pytest.raises(UsageError, match="sudo dnf install jemalloc gperftools-libs"):
        install(["jemalloc", "tcmalloc"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[a]\nallocator = "system"\nenv.X = "1"', "Did you mean environment"),
        ('[a]\nallocator = "dlmalloc"\nenvironment = {}', "dlmalloc"),
        ('[jemalloc]\nallocator = "system"\nenvironment = {}', "taken"),
        ("[a]\nallocator = system", "line 2"),
    ],
)
def test_a_wrong_tuning_is_explained(tmp_path, monkeypatch, text, words):
    (tmp_path / "tunings.toml").write_text(text)
    monkeypatch.setenv("LEAKHUNT_TUNINGS", str(tmp_path / "tunings.toml"))
    with pytest.raises(UsageError, match=words):
        tunings()


def choose(*slacks_mb, sites=()):
    """One list of repeats for the system, and one for jemalloc."""
    facts = {"system": {}, "jemalloc": {"allocator_preload": "libjemalloc.so.2"}}
    recordings = [
        record(3000, *sites, slack=slack * 10**6, allocator=name, **facts[name])
        for name, repeats in zip(facts, slacks_mb, strict=True)
        for slack in repeats
    ]
    return judge_run(Run(Manifest(1, "", "app.py", ""), recordings)).allocators


@pytest.mark.parametrize(
    ("system", "jemalloc", "winner"),
    [
        ([200, 210, 205], [160, 165, 170], "jemalloc"),
        ([200, 300, 400], [100, 150, 210], None),
        ([200, 200, 200], [195, 195, 195], None),
        ([200], [165], None),
        ([200], [50], "jemalloc"),
        ([50], [200], None),
    ],
)
def test_a_winner_must_lead_beyond_the_noise(system, jemalloc, winner):
    choice = choose(system, jemalloc)
    assert choice.winner == winner
    assert choice.systemd == (['Environment="LD_PRELOAD=libjemalloc.so.2"'] if winner else [])


def test_a_leak_under_every_allocator_is_the_programs():
    choice = choose([200], [50], sites=[leak(3000)])
    assert choice.winner is None
    assert "the program's" in choice.summary
