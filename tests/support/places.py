"""Where the tests find the project's files and their own."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests/programs"
STAND_INS = ROOT / "tests/stand_ins"
STORED = ROOT / "tests/stored"
