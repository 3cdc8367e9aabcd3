"""Files as editors and Windows save them give the same result, or the line and the cause."""

import re
import runpy
from pathlib import Path

import pytest

from leakhunt._internal.allocators.catalogue import tunings
from leakhunt._internal.errors import UsageError
from leakhunt._internal.options.budgets import BUDGETS
from leakhunt._internal.options.requirements import read_requirements
from leakhunt._internal.options.settings import read_settings
from leakhunt._internal.paths import bundled
from leakhunt._internal.workflows.cells.runners import Scheduling
from leakhunt._internal.workflows.gate.plan import read_plan
from leakhunt._internal.workflows.loading.scenario_python import read_needs

ONE_RUNNER = Scheduling()  # which asks the interpreter only once
BLOCK = '# /// script\n# dependencies = ["numpy"]\n# ///\n'


def plan(path):
    return [
        (cell.name, cell.options.iterations)
        for cell in read_plan(path, {}, {}, print, ONE_RUNNER).cells
    ]


def suppressions(path):
    rules = read_settings({"suppressions": path}, BUDGETS)["suppressions"]
    return [rule.pattern for rule in rules]


def tuning(_path):
    return tunings()["mine"].environment


def requirements(path):
    return read_requirements([], [path]).wanted


def block(path):
    return read_needs(str(path)).dependencies


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEAKHUNT_TUNINGS", "typed")
    Path("a.py").touch()
    Path("typed").touch()
    return Path("typed")


SAVINGS = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "loose": lambda text: ("\n \n" + text.replace("\n", " \t\n") + "\n\n").encode(),
    "unended": lambda text: text.rstrip().encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-le"),
}
CLEAN_FILES = [
    (plan, 'Iterations = "10k"\n[[Scenarios]]\nscenario = "a.py"\nNAME = "é"\n', [("é", 10_000)]),
    (plan, '[tool.leakhunt]\niterations = 5\nscenarios = ["a.py"]\n', [("a", 5)]),
    (suppressions, "leak:café.py\n# known\nLEAK : ^a::b$  # too\n", ["café.py", "^a::b$"]),
    (tuning, '[Mine]\nAllocator = "Jemalloc"\nenvironment.A = 2\n', {"A": "2"}),
    (requirements, "a==1 \\\n  --hash=sha256:00\n# é\nb\n", ["a==1", "b"]),
]


@pytest.mark.parametrize(("read", "text", "value"), CLEAN_FILES)
def test_however_it_was_saved(file, monkeypatch, read, text, value):
    if read is not tuning:
        monkeypatch.delenv("LEAKHUNT_TUNINGS")
    for name, save in SAVINGS.items():
        file.write_bytes(save(text))
        assert read(file) == value, name


@pytest.mark.parametrize(
    "saving", [name for name in SAVINGS if name not in ("powershell", "unmarked utf-16")]
)
def test_inline_dependencies_however_they_were_saved(file, saving):
    file.write_bytes(SAVINGS[saving](BLOCK))
    assert block(file) == ["numpy"]


@pytest.mark.parametrize(
    ("read", "content", "words"),
    [
        (suppressions, b"leak:a\nleak:caf\xe9", "typed is not UTF-8 text, at line 2"),
        (suppressions, b"leak:a\r\n\r\nleak=b", "typed:3: 'leak=b' is not a rule"),
        (tuning, b"\n[mine]\nallocator = 'x'\nenvironment = {}", "typed:2: [mine] names the"),
        (tuning, b"[mine]\nallocator = 'system'\nenvironment.'A=B' = 1", "no variable's name"),
        (block, b"\n# /// script\n# dependencies = []\n", "from line 2, it must be"),
        (block, BLOCK.replace("]\n", "]\n\n").encode(), "from line 1, it must be"),
        (block, BLOCK.replace("# /// s", "#/// S").encode(), "from line 1, it must be"),
        (block, BLOCK.replace("dependencies", "Dependencies").encode(), "write dependencies"),
        (block, BLOCK.replace("dependencies", "requires_python").encode(), "write requires-python"),
        (block, b"\n\n" + BLOCK.replace("=", ":").encode(), "at line 4"),
    ],
)
def test_what_would_be_misread_is_refused(file, read, content, words):
    file.write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(words)):
        read(file)


def test_a_stray_quote_does_not_swallow_the_texts_after_it(tmp_path):
    read_texts = runpy.run_path(str(bundled("scenarios/text_embedding.py")))["read_texts"]
    path = tmp_path / "texts.csv"
    path.write_text('Export\nid,text\n1,"two\nlines"\n2,last\n')
    assert read_texts(path, "text") == ["two\nlines", "last"]
    path.write_text('Export\nid,text\n1,"two\nlines"\n2,"open\n3,last\n')
    with pytest.raises(SystemExit, match="line 5 has a stray quote"):
        read_texts(path, "text")
