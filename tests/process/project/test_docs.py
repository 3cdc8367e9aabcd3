"""The tutorial's commands do what it says."""

import os
import re
import subprocess
import sys
from pathlib import Path

from places import ROOT


def test_the_tutorial(tmp_path, free_port):
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, source in re.findall(r"Save this as `(.+?)`.*?```python\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(source)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    shown = subprocess.run(
        ["sh", "-e", "-c", "exec 2>&1\n" + commands.replace("8000", str(free_port))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    for words in ("an iteration at scenario.py:11.", "scenario.RECENT (list)", "scenario.py:12"):
        assert words in text
        assert words in shown
    assert "GATE PASSED" in shown
    assert re.search(r"Trigger +(.*)", text)[1] in " ".join(shown.split())
    assert len((tmp_path / "guilty.jsonl").read_text().splitlines()) == 3


def test_the_python_api_page(tmp_path, write_scenario):
    write_scenario("def step(state, i):\n    faults.allocate(64, 0)")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.S)
    shown = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert shown.startswith("native 6")


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
