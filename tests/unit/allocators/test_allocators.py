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
    assert "the program's. Fix the leak, then choose an allocator." in choice.summary


def compare(change):
    """Compares a run under the system's allocator with one that differs by `change` alone."""
    recordings = [record(3000, slack=10**8, allocator=name) for name in ("system", "jemalloc")]
    change(*(each.history for each in recordings))
    return judge_run(Run(Manifest(1, "", "app.py", ""), recordings)).allocators


def test_pages_of_files_make_no_winner():
    def keep_more_files(system, _):
        system.rss = [each + 300 * 10**6 for each in system.rss]

    choice = compare(keep_more_files)
    assert choice.winner is None
    assert choice.rows[0].steady_anonymous == choice.rows[1].steady_anonymous


@pytest.mark.parametrize(("cpu_factor", "is_busy"), [(1.03, True), (2.2, False)])
def test_a_slower_run_with_the_same_cpu_time_is_put_down_to_the_machine(cpu_factor, is_busy):
    def slow_down(_, jemalloc):
        jemalloc.seconds = [2.2 * each for each in jemalloc.seconds]
        jemalloc.cpu_seconds = [cpu_factor * each for each in jemalloc.cpu_seconds]

    choice = compare(slow_down)
    assert ("machine was probably busy" in choice.summary) == is_busy
    assert choice.rows[1].cpu_seconds.median == pytest.approx(cpu_factor / 1000)
