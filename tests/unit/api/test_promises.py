"""What programs and files that users write may rely on.

`promised.txt` lists it. A line may be added there, on purpose. None is ever changed or removed.
"""

import dataclasses
import inspect
import json
import typing

import click
import msgspec
import yaml
from places import ROOT

import leakhunt
from leakhunt._internal.cli.main import command_line
from leakhunt._internal.errors import ExitStatus
from leakhunt._internal.integrations.prometheus.metrics import HELP
from leakhunt._internal.model.bisection import Bisection
from leakhunt._internal.model.comparison import Comparison
from leakhunt._internal.options.budgets import COMMAND_SETTINGS, GATE_SETTINGS
from leakhunt._internal.report.json import render_schema


def commands(command, path):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, f"{path} {name}")


def command_line_surface():
    for path, command in commands(command_line, "leakhunt"):
        yield f"command {path}"
        for option in (each for each in command.params if isinstance(each, click.Option)):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"flag {path} {flag}" + " VALUE" * (not option.is_flag)
                for choice in getattr(option.type, "choices", ()):
                    yield f"flag {path} {flag} {choice}"
    yield from (f"exit status {each.value} {each.name}" for each in ExitStatus)


def python_surface():
    for name in leakhunt.__all__:
        value = getattr(leakhunt, name)
        yield f"python {name}"
        if inspect.isclass(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            members = {each.name for each in fields} | set(dir(value)) - set(dir(Exception))
            yield from (f"python {name}.{each}" for each in members if each[0] != "_")
        elif callable(value):
            for at, each in enumerate(inspect.signature(value).parameters.values()):
                if each.kind == each.VAR_KEYWORD:
                    keys = typing.get_args(each.annotation)[0].__annotations__
                    yield from (f"python {name}({key}=)" for key in keys)
                else:
                    place = "" if each.kind == each.KEYWORD_ONLY else f"{at}: "
                    yield f"python {name}({place}{each.name}{'=' * (each.default != each.empty)})"


def forms(schema):
    """Each form that a value may take."""
    if "anyOf" in schema:
        return [form for each in schema["anyOf"] for form in forms(each)]
    if "enum" in schema:
        return list(map(json.dumps, schema["enum"]))
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    inner = schema.get("items") or schema.get("additionalProperties")
    return [f"{schema['type']} of {each}" for each in forms(inner)] if inner else [schema["type"]]


def json_surface():
    for schema in (json.loads(render_schema()), *map(msgspec.json.schema, (Comparison, Bisection))):
        for name, definition in schema["$defs"].items():
            for field, value in definition["properties"].items():
                yield from (f"json {name}.{field}: {each}" for each in forms(value))


def other_surfaces():
    yield from (f"setting {key}" for key in GATE_SETTINGS | COMMAND_SETTINGS)
    yield from (f"metric leakhunt_{name}" for name in HELP)
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    yield from (f"action {side} {name}" for side in ("inputs", "outputs") for name in action[side])


def surface():
    return {*command_line_surface(), *python_surface(), *json_surface(), *other_surfaces()}


def test_every_promise_is_kept_and_none_is_made_by_accident():
    promised = set((ROOT / "tests/promised.txt").read_text().splitlines())
    assert sorted(promised - surface()) == [], "These were released, and must keep working."
    assert sorted(surface() - promised) == [], "Make these private, or add them to promised.txt."


def test_every_module_is_private():
    modules = [path.relative_to(ROOT / "leakhunt") for path in ROOT.glob("leakhunt/**/*.py")]
    assert [path for path in modules if path.parts[0][0] != "_"] == []


def test_every_help_has_an_example():
    for path, command in commands(command_line, "leakhunt"):
        text = command.get_help(click.Context(command))
        assert path in text.partition("Example")[2], path
        assert "...\n" not in text.partition("Commands:")[2], path
