"""Turns declared options into click's flags, and reads back what the user gave."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

from ..options.settings import Fields, Options, options_of, read_settings
from ..options.soak import StorageOptions

_Command = TypeVar("_Command", bound=Callable[..., Any])
# What click passes to a command, by each option's key.
Flags = Mapping[str, Any]

json_flag = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON, and nothing else."
)


def flags_for(*groups: Options) -> Callable[[_Command], _Command]:
    """Give a command a flag for each option. The command reads them with `read_flags`."""
    last = options_of(StorageOptions)
    options = [each for group in groups for each in group.values()]
    options.sort(key=lambda each: each.key in last)

    def add_flags(command: _Command) -> _Command:
        for each in reversed(options):
            command = click.option(
                *each.flags or [each.flag],
                each.key,
                metavar=each.type.metavar,
                is_flag=None if each.type.metavar else True,  # False makes a value optional
                multiple=each.type.is_many,
                required=each.default is dataclasses.MISSING,
                help=each.help_in.get(command.__name__, each.help),
            )(command)
        return command

    return add_flags


def given_flags(flags: Flags, options: Options) -> dict[str, Any]:
    """Return those of `options` that the user gave, since a default must not win over a plan."""
    return {key: flags[key] for key in options if flags.get(key) not in (None, False, ())}


def read_flags(flags: Flags, options: Options) -> Fields:
    return read_settings(given_flags(flags, options), options, None, lambda key: options[key].flag)
