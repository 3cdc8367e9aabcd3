"""`leakhunt attach`, on processes that these tests start, and its verdicts on scripted levels."""

import contextlib
import mmap
import os
import random

import pytest

from leakhunt._internal.model.recording import Recording, Watch
from leakhunt._internal.model.series import WATCHED_SERIES, Series
from leakhunt._internal.model.units import MIB
from leakhunt._internal.sources.outside import smaps
from leakhunt._internal.sources.outside.watched import add_reading
from leakhunt._internal.store.consistency import find_inconsistency
from leakhunt._internal.verdict.process import judge


def test_memory_is_told_apart_by_kind_of_mapping(tmp_path):
    before = smaps.read_smaps(os.getpid()).resident
    (tmp_path / "data").write_bytes(bytes(8 * MIB))
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((tmp_path / "data").open("rb"))
        for descriptor, size, flags in (
            (-1, 32 * MIB, mmap.MAP_PRIVATE),
            (-1, 16 * MIB, mmap.MAP_SHARED),
            (file.fileno(), 8 * MIB, mmap.MAP_PRIVATE),
        ):
            stack.enter_context(mmap.mmap(descriptor, size, flags)).write(bytes(size))
        after = smaps.read_smaps(os.getpid()).resident
    for kind, mebibytes in (("anonymous", 32), ("shared", 16), ("files", 8)):
        assert after[kind] - before[kind] == pytest.approx(mebibytes * MIB, abs=4 * MIB)


def attached():
    series = {name: Series("seconds") for name in WATCHED_SERIES}
    return Recording("system", 1, counted_by="clock", mode="attached", watch=Watch(), series=series)


def scripted(name, levels_at, seconds=600):
    recording = attached()
    for second in range(seconds + 1):
        add_reading(recording.series[name], second, levels_at(second))
        if name != "totals":
            add_reading(recording.series["totals"], second, {"anonymous": 100 * MIB})
    return judge(recording)


@pytest.mark.parametrize(
    ("level_at", "verdict"),
    [
        (lambda at, _: at // 5, "leak"),
        (lambda at, _: min(at, 400), "inconclusive"),
        (lambda at, _: at % 70, "inconclusive"),
        (lambda at, _: at % 350, "inconclusive"),
        (lambda at, _: max(0, at - 500), "inconclusive"),
        (lambda at, _: 500 * (at > 450), "inconclusive"),
        (lambda at, _: int(20 * at**0.5), "inconclusive"),
        (lambda _, noise: noise.randrange(200), "inconclusive"),
    ],
    ids=["steady", "pool", "saw", "long saw", "late burst", "step", "slowing", "noise"],
)
def test_only_a_steady_count_is_a_leak_even_beside_busy_sockets(level_at, verdict):
    noise = random.Random(1)
    run = scripted("fd", lambda at: {"/tmp/*": level_at(at, noise), "socket": noise.randrange(50)})
    assert run.verdict == verdict


def test_threads_that_only_change_their_name_are_no_leak():
    assert not scripted("thread", lambda at: {"busy": at, "idle": 600 - at}).findings


@pytest.mark.parametrize(
    ("mebibytes_at", "words"),
    [
        (lambda at: at, "does not prove a leak"),
        (lambda at: 50 * ((at + 20) // 160), "does not prove a leak"),
        (lambda at: min(at, 200), "and stopped"),
        (lambda at: at % 50, "Nothing kept growing"),
        (lambda at: 0, "does not rule out a leak"),
    ],
)
def test_rss_alone_neither_convicts_nor_clears(mebibytes_at, words):
    run = scripted("totals", lambda at: {"anonymous": (100 + mebibytes_at(at)) * MIB})
    assert (run.verdict, run.findings) == ("inconclusive", [])
    assert words in run.summary


def test_a_long_watch_stays_small_and_keeps_its_floors():
    recording = attached()
    track = recording.series["fd"]
    for second in range(2000):
        add_reading(track, second, {"steady": 9 * (second != 777), f"/tmp/{second}/*": 1})
    assert (len(track.at), len(track.levels)) == (160, 25)
    assert (track.levels["others"][-1], min(track.floors["steady"])) == (1, 0)
    assert find_inconsistency(recording) is None
    track.floors["steady"].pop()
    assert find_inconsistency(recording)
