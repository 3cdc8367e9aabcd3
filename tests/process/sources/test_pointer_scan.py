"""The quick scan that may end a run early must not take a held block for a lost one."""

import subprocess
import sys

import pytest

from leakhunt._internal.sources import procfs
from leakhunt._internal.sources.probe.pointer_scan import count_pointed_at

PROGRAM = """
import ctypes, struct, sys
malloc = ctypes.CDLL(None).malloc
malloc.restype = ctypes.c_void_p
kept = bytearray()
for _ in range(100):
    address = malloc(4000)
    kept += {entry}
    print(address)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("entry", "is_held"),
    [
        ("struct.pack('=Q', address)", True),
        ("struct.pack('=IQI', 1, address, 2)", True),
        ("struct.pack('=Q', address | 0xbeef << 48)", True),
        ("b''", False),
    ],
    ids=["plain", "packed", "tagged", "lost"],
)
def test_pointers_are_found_however_they_are_stored(entry, is_held):
    command = [sys.executable, "-c", PROGRAM.format(entry=entry)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        blocks = {int(line): 4000 for line in iter(process.stdout.readline, b"\n")}
        count = count_pointed_at(process.pid, procfs.regions(process.pid), blocks, 60)
    assert count == 100 if is_held else count < 25
