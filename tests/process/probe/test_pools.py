"""The public interface for pools, and how a pool comes to be trusted."""

import subprocess
import sys

import pytest
from places import PROGRAMS, ROOT

FIRST_LINE = 4  # of a step's body


@pytest.fixture(scope="module")
def own_pool(tmp_path_factory):
    library = tmp_path_factory.mktemp("pool") / "libtiles.so"
    flags = ["-O1", "-Wall", "-Werror", "-shared", "-fPIC", f"-I{ROOT}/allocators/probe"]
    subprocess.run(["cc", *flags, PROGRAMS / "own_pool.c", "-o", library], check=True)
    return (
        f"tiles = ctypes.CDLL({str(library)!r}); tiles.use_blocks(ROOM, 1)\ndef step(state, i):\n"
    )


@pytest.mark.parametrize("spare_blocks", [1, 20_000], ids=["growing", "with-room"])
def test_a_leak_in_a_pool_is_counted_once_at_its_own_line(soak, own_pool, spare_blocks):
    body = "    tiles.use_blocks(5, 1)\n    tiles.take_block()"
    run = soak(own_pool.replace("ROOM", str(spare_blocks)) + body, 15_000)
    (finding,) = run.findings
    assert (finding.kind, finding.pool, finding.place.line) == ("native", "tiles", FIRST_LINE + 1)
    assert finding.per_iteration == pytest.approx(1024, rel=0.1)
    assert (run.undecided, run.levelled) == ([], [])
    assert [(each.name, each.live_bytes) for each in run.pools] == [("tiles", 15_000 * 1024)]


def test_a_pool_whose_releases_are_not_seen_is_not_believed(soak, own_pool):
    run = soak(own_pool.replace("ROOM", "1") + "    tiles.use_blocks(1 + i % 300, 0)")
    assert run.verdict == "clean"
    assert [(each.name, each.live_bytes) for each in run.pools] == [("tiles", None)]
    assert any("never seen to be released" in note for note in run.notes)


def test_without_leakhunt_the_pool_works_as_it_did(own_pool):
    code = f"import ctypes; {own_pool.replace('ROOM', '9')}    tiles.take_block()\nstep(0, 0)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
