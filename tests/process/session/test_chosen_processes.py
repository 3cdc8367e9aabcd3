"""`--judge` chooses the processes that decide the verdict."""

import sys

import pytest

LOOP = """
import ctypes, sys, time
kept, mark = [], ctypes.PyDLL(None).leakhunt_mark
for _ in range(2500):
    mark(None)
    kept += [bytes(2000)] * ("leaky" in sys.argv[0])
    time.sleep(0.0005)
"""


@pytest.mark.parametrize(
    ("name", "verdict"), [("sound", "clean"), ("leaky.py", "leak"), ("absent", "leak")]
)
def test_only_the_chosen_processes_decide(run_json, tmp_path, name, verdict):
    for script in ("sound.py", "leaky.py"):
        (tmp_path / script).write_text(LOOP)
    both = f"{sys.executable} sound.py & {sys.executable} leaky.py; wait"
    _, result = run_json("--judge", name, "--", "sh", "-c", both)
    assert result["verdict"] == verdict
    if name == "absent":  # nothing may pass, and the names that there are are given
        assert all(run["verdict"] in ("leak", "inconclusive") for run in result["runs"])
        assert any("sound.py" in run["advice"] for run in result["runs"])
        return
    assert [name in run["name"] for run in result["runs"]] == [True]
    if name == "sound":
        assert any("leaky.py (leak)" in note for note in result["commands"][0]["notes"])
