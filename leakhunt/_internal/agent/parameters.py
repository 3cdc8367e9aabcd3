"""Gives a parameter's text the type of its default, in the target and ahead of it alike."""

import difflib
import math
from collections.abc import Mapping
from typing import Any

PARAMETERS = "PARAMS"

_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


class ParameterError(Exception):
    """A parameter is unknown or wrong. Its value is never quoted, since it may be a secret."""


def _converted(text: str, default: object) -> object:
    if isinstance(default, bool):
        return _SWITCHES[text.strip().lower()]
    if isinstance(default, int):
        return int(text)
    if isinstance(default, float):
        if math.isnan(number := float(text)):
            raise ValueError
        return number
    if isinstance(default, list | tuple):
        like = default[0] if default else None
        return type(default)(_converted(each.strip(), like) for each in text.split(",") if each)
    if default is None:
        return text
    if isinstance(default, str) or hasattr(default, "__fspath__"):
        return type(default)(text)  # type: ignore[call-arg]
    raise TypeError


def _wanted(default: object) -> str:
    if isinstance(default, list | tuple):
        return f"values with commas between them, each {_wanted(default[0])}"
    if isinstance(default, bool):
        return "true or false"
    return "a whole number" if isinstance(default, int) else "a number"


def convert_parameters(label: str, defaults: object, given: Mapping[str, str]) -> dict[str, Any]:
    if not isinstance(defaults, dict) or not defaults:
        raise ParameterError(
            f"{label} has no parameters. Leave --param out, or give the scenario a dict of "
            f'defaults, such as {PARAMETERS} = {{"batch": 8}}.'
        )
    values = {}
    for spelt, text in given.items():
        name = spelt if spelt in defaults else spelt.replace("-", "_")
        if name not in defaults:
            names = list(map(str, defaults))
            (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
            raise ParameterError(
                f"{label} has no parameter {spelt}. Did you mean {nearest}? "
                f"It has {', '.join(names)}."
            )
        default = defaults[name]
        try:
            values[name] = _converted(text, default)
        except (KeyError, ValueError):
            raise ParameterError(
                f"The parameter {name} takes {_wanted(default)}. Its default is {default!r}."
            ) from None
        except TypeError:
            raise ParameterError(
                f"The parameter {name} cannot be set. In {label}, make its default a text, "
                "a number, a bool, a list of those, or None."
            ) from None
    return values
