"""One declaration gives an option its flag, its key, its repetition and its fingerprint."""

import dataclasses
import inspect
import typing
from pathlib import Path

import click
import pytest

import leakhunt
from leakhunt._internal.api import Side
from leakhunt._internal.cli.flags import flags_for, read_flags
from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.budgets import Budgets, parse_rules
from leakhunt._internal.options.budgets import BUDGETS
from leakhunt._internal.options.compare import CompareOptions, Settings
from leakhunt._internal.options.settings import (
    COUNT,
    option,
    options_of,
    read_settings,
    write_flags,
)
from leakhunt._internal.options.soak import AttachOptions, RunOptions, SoakOptions, fingerprint_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterOptions(SoakOptions):
    batch_size: int = option(COUNT, "Requests in a batch.", key="batch", default=8)


def parse(holder, words):
    options = options_of(holder)

    @click.command()
    @flags_for(options)
    def command(**flags):
        return read_flags(flags, options)

    return command(words, standalone_mode=False)


def test_a_new_option_needs_only_its_declaration():
    assert parse(LaterOptions, ["--batch", "1k"]) == {"batch_size": 1000}
    assert read_settings({"batch": 1000}, options_of(LaterOptions, "plan")) == {"batch_size": 1000}
    usual, changed = LaterOptions(scenario="a.py"), LaterOptions(scenario="a.py", batch_size=2)
    assert (write_flags(usual), write_flags(changed)) == ([], ["--batch", "2"])
    assert fingerprint_text(usual) == fingerprint_text(SoakOptions(scenario="a.py"))
    assert fingerprint_text(usual) != fingerprint_text(changed)


def test_stored_fingerprints_stay_valid():
    assert fingerprint_text(SoakOptions(scenario="a.py", threads=2)) == (
        "SoakOptions(inputs=(), allocators=(), iterations=None, duration_seconds=None, "
        "warmup_iterations=None, memory_limit_bytes=None, environment={}, out=None, "
        "keeps_private=False, scenario='a.py', parameters=None, python=None, threads=2, "
        "stall_seconds=600.0, repeat=1, tracemalloc=False, memray=False, check_finite=False)"
    )
    assert repr(Budgets(suppressions=tuple(parse_rules("leak:a", "a.supp")))) == (
        "Budgets(leak_bytes_per_iteration=None, peak_rss_bytes=None, leak_bytes_per_hour=None, "
        "steady_rss_bytes=None, descriptors=None, threads=None, peak_gpu_bytes=None, "
        "p99_seconds={}, suppressions=(Rule(pattern='a', file='a.supp', line=1),), baseline=())"
    )


@pytest.mark.parametrize(
    "options",
    [
        SoakOptions(
            scenario="a.py",
            inputs=(Path("../a.jsonl"), Path("b.txt")),
            allocators=("system", "./libmine.so"),
            duration_seconds=0.25,
            warmup_iterations=0,
            memory_limit_bytes=2**31,
            environment={"A": "x=\udcff", "B": ""},
            parameters={"texts": "./t.csv"},
            python=".venv",
            threads=2,
            check_finite=True,
        ),
        RunOptions(command=("a",), urls=("http://127.0.0.1/",), headers=("A: b",), concurrency=2),
        AttachOptions(pid=1, duration_seconds=5, memray=True, keeps_private=True),
    ],
    ids=["soak", "run", "attach"],
)
def test_written_flags_are_read_back_the_same(options):
    defaults = {each.field: each.default for each in options_of(options).values()}
    read = parse(type(options), write_flags(options))
    assert dataclasses.replace(options, **(defaults | read)) == options


def keywords_of(function):
    *named, rest = inspect.signature(function).parameters.values()
    typed = typing.get_args(rest.annotation)[0].__annotations__
    return {each.name for each in named if each.kind == each.KEYWORD_ONLY} | typed.keys()


def test_the_apis_types_name_the_declared_options():
    soak = {*options_of(SoakOptions, "plan"), "out"}
    assert keywords_of(leakhunt.soak) == soak
    run = {*options_of(RunOptions, "plan"), "out"}
    assert keywords_of(leakhunt.run) == run
    assert keywords_of(leakhunt.gate) == soak | run | BUDGETS.keys()
    assert Side.__annotations__.keys() == options_of(Settings).keys()
    compare = {*options_of(CompareOptions), *options_of(Settings), "base_settings", "new_settings"}
    assert keywords_of(leakhunt.compare) == compare


def test_each_budget_has_an_option():
    declared = {each.field for each in BUDGETS.values()} - {"leak_rate"}
    rates = {"leak_bytes_per_iteration", "leak_bytes_per_hour"}
    assert declared | rates == {each.name for each in dataclasses.fields(Budgets)}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"threads": True}, "threads: True is not a text or a number"),
        ({"threads": [2]}, r"threads: \[2\] is not a text or a number"),
        ({"python": b"python3"}, "python: b'python3' is not a text"),
        ({"repeat": 101}, "repeat: '101' is out of range. Give 1 to 100"),
        ({"memray": 1}, "memray: 1 is neither true nor false"),
        ({"env": ["swordfish"]}, "env: Each value needs its name"),
        ({"env": {"A B": "swordfish"}}, "env: Each variable needs a plain name"),
        ({"param": {"a": {"b": "swordfish"}}}, "param: Each parameter needs"),
    ],
)
def test_a_wrong_value_is_named_unless_it_may_be_a_secret(settings, words):
    with pytest.raises(UsageError, match=words) as refused:
        read_settings(settings, options_of(SoakOptions))
    assert "swordfish" not in str(refused.value)
