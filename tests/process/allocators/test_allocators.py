"""Finding, installing, tuning and choosing allocators."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from leakhunt._internal.allocators.catalogue import find_allocator, profiles, tunings
from leakhunt._internal.errors import UsageError
from leakhunt._internal.workflows.allocators import install

# Freeing one huge block raises glibc's mmap threshold. Later blocks then come from its heap,
# which the small survivors between them keep it from giving back.
FRAGMENTING = """
    KEPT = []
    def step(state, i):
        if i == 100:
            faults.allocate(30_000_000, 1)
            pairs = [(b"x" * 1_000_000, b"y" * (20_000 + i)) for _ in range(200)]
            KEPT.extend(small for _, small in pairs)
    """


def test_the_list_shows_what_is_usable_and_the_tunings(cli):
    shown = cli("allocators").stdout
    assert shown.count("usable") == len(profiles())
    assert "MALLOC_ARENA_MAX=2" in shown


def test_install_fills_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LEAKHUNT_CACHE", str(tmp_path))
    if shutil.which("apt-get"):
        install(["mimalloc"])
        assert find_allocator("mimalloc").library.is_relative_to(tmp_path)
    else:
        with pytest.raises(UsageError, match="only on Debian"):
            install(["mimalloc"])


def test_doctor_finds_its_leak_under_each_allocator(cli):
    done = cli("doctor")
    assert (done.returncode, done.stdout.count("Found the planted")) == (0, len(profiles()))


def test_a_library_path_with_a_space_and_a_colon(soak_outcome, tmp_path):
    library = shutil.copy(find_allocator("jemalloc").library, tmp_path / "je malloc:é.so")
    (recording,) = soak_outcome("def step(s, i): pass", 100, str(library)).run.recordings
    assert (recording.status, recording.allocator_library) == ("completed", str(library))


def test_an_allocator_that_the_user_preloads_is_not_reported_as_the_system(cli, write_scenario):
    done = cli(
        "soak",
        write_scenario("def step(s, i): pass"),
        LD_PRELOAD=find_allocator("jemalloc").library,
    )
    assert done.returncode == 2
    assert "not by glibc" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_users_own_tuning_reaches_the_target(soak_outcome, tmp_path, monkeypatch, encoding):
    text = '[Mine]\r\nallocator = "glibc"\r\n\r\nenvironment.MALLOC_ARENA_MAX = 3\r\n'
    (tmp_path / "tunings.toml").write_bytes(text.encode(encoding))
    monkeypatch.setenv("LEAKHUNT_TUNINGS", str(tmp_path / "tunings.toml"))
    source = "import os\ndef step(s, i): assert os.environ['MALLOC_ARENA_MAX'] == '3'"
    (recording,) = soak_outcome(source, 100, "mine").run.recordings
    assert (recording.status, recording.allocator_settings) == (
        "completed",
        {"MALLOC_ARENA_MAX": "3"},
    )


def test_all_runs_every_allocator_and_tuning_interleaved(cli, write_scenario):
    scenario = write_scenario("def step(s, i): pass")
    done = cli("soak", scenario, "--allocator", "all", "--repeat", 2, "--iterations", 100, "--json")
    result, names = json.loads(done.stdout), [*profiles(), *tunings()]
    assert [run["allocator"] for run in result["runs"]] == names + names[::-1]
    assert [row["repeats"] for row in result["allocators"]["rows"]] == [2] * len(names)


def test_the_advised_setting_cuts_rss_without_leakhunt_as_predicted(soak_outcome, tmp_path):
    outcome = soak_outcome(FRAGMENTING, 1000, allocators=("system", "glibc-mmap"))
    system, tuned = outcome.result.runs
    choice = outcome.result.allocators
    assert system.verdict == "fragmentation"
    assert "MALLOC_MMAP_THRESHOLD_=131072" in system.suggestions[0]
    assert (choice.winner, choice.dockerfile) == (
        "glibc-mmap",
        ['ENV MALLOC_MMAP_THRESHOLD_="131072"'],
    )
    loop = "import scenario\nfor i in range(1000): scenario.step(None, i)\n"
    loop += "print(open('/proc/self/statm').read().split()[1])"
    for run, environment in ((system, {}), (tuned, choice.environment)):
        pages = subprocess.check_output(
            [sys.executable, "-c", loop], cwd=tmp_path, env=os.environ | environment
        )
        assert int(pages) * os.sysconf("SC_PAGESIZE") == pytest.approx(run.steady_rss, abs=10e6)
