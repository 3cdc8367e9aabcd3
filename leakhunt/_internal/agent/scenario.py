"""Loads a scenario and checks that it keeps the contract."""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .channel import Channel
from .renamed import other_name

if TYPE_CHECKING:
    from .outputs import OutputWatch, ReplyCounter

MODEL_SUFFIX = ".djl-model"
# Compiling takes up to a few hundred times as much memory.
MOST_SOURCE_BYTES = 16 << 20
_MOST_INPUTS, _LONGEST_INPUT_NAME = 100_000, 300
PIPELINE = ("preprocess", "infer", "postprocess")
_ARGUMENTS = {
    "setup": (),
    "step": ("state", "i"),
    "preprocess": ("state", "i"),
    "infer": ("state", "x"),
    "postprocess": ("state", "y"),
    "teardown": ("state",),
    "leakhunt_inputs": ("state",),
}


class InvalidScenarioError(Exception):
    """The scenario is wrong as written, as opposed to failing as it runs."""


class Scenario:
    def __init__(self, module: ModuleType, label: str, functions: object = None) -> None:
        """Take the stages from the module, or from `functions` if that is given."""
        self.module = module
        self.replies: ReplyCounter | None = None
        self.watch: OutputWatch | None = None
        self.may_refuse = False
        self.input_count = 0  # where iterations take their inputs in turn from a known set
        self.before_trials: Callable[[], None] = lambda: None
        self._pid = os.getpid()
        owner = functions or module
        found = {name: getattr(owner, name) for name in _ARGUMENTS if hasattr(owner, name)}
        # A scenario with `step` may well call helpers that bear the stages' names.
        names = ["step"] if "step" in found else list(PIPELINE)
        missing = [name for name in names if name not in found]
        if missing == list(PIPELINE):
            raise InvalidScenarioError(
                f"{label} has no `step`. Define `step(state, i)`, or the three stages "
                "`preprocess(state, i)`, `infer(state, x)` and `postprocess(state, y)`."
            )
        if missing:
            raise InvalidScenarioError(
                f"{label} lacks `{'` and `'.join(missing)}`. Define all three stages, "
                "or one `step(state, i)`."
            )
        for name in found.keys() & {"setup", "teardown", "leakhunt_inputs", *names}:
            _check_function(label, name, found[name])
        self.setup: Callable[[], Any] | None = found.get("setup")
        self.teardown: Callable[[Any], Any] | None = found.get("teardown")
        self.leakhunt_inputs: Callable[[Any], Any] | None = found.get("leakhunt_inputs")
        self.stages: dict[str, Callable[[Any, Any], Any]] = {name: found[name] for name in names}

    def set_up(self, complete: Callable[[Any], Any]) -> Any:
        """Run `setup`. A scenario that is given parameters may refuse them by `sys.exit("why")`."""
        try:
            return complete(self.setup()) if self.setup else None
        except SystemExit as error:
            if self.may_refuse and isinstance(error.code, str) and os.getpid() == self._pid:
                raise InvalidScenarioError(error.code) from None
            raise

    def name_inputs(self, state: Any) -> list[str]:
        """Return what `leakhunt_inputs` calls each input, if the scenario has that function."""
        if not self.leakhunt_inputs:
            return []
        names = self.leakhunt_inputs(state)
        if not (isinstance(names, list | tuple) and 0 < len(names) <= _MOST_INPUTS):
            raise InvalidScenarioError(
                f"`leakhunt_inputs` must return a list of 1 to {_MOST_INPUTS:,} texts, one for "
                "each input that the iterations take in turn."
            )
        self.input_count = len(names)
        return [str(each)[:_LONGEST_INPUT_NAME] for each in names]

    def watch_outputs(self, channel: Channel, checks_finite: bool, keeps_private: bool) -> None:
        """Start to check results and replies, if there is need. Call it before a driver is made."""
        if checks_finite or self.replies:
            from .outputs import OutputWatch  # other soaks do not pay for it

            self.watch = OutputWatch(channel, self.replies, checks_finite, keeps_private)
            self.watch.publish()


def _check_function(label: str, name: str, function: Any) -> None:
    wanted = f"`{name}({', '.join(_ARGUMENTS[name])})`"
    if not callable(function):
        raise InvalidScenarioError(f"In {label}, `{name}` is not a function. Define {wanted}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidScenarioError(
            f"In {label}, `{name}` is a generator, so calling it would run nothing. "
            "Use `return` in place of `yield`."
        )
    try:
        inspect.signature(function, follow_wrapped=False).bind(*_ARGUMENTS[name])
    except TypeError:
        raise InvalidScenarioError(
            f"In {label}, `{name}` takes the wrong arguments. It is called as {wanted}."
        ) from None
    except ValueError:
        pass  # a built-in, which has no signature to check


def _compile(path: str, label: str) -> Any:
    try:
        if os.path.getsize(path) > MOST_SOURCE_BYTES:
            raise InvalidScenarioError(
                f"{label} is larger than {MOST_SOURCE_BYTES >> 20} MiB, the limit for a scenario. "
                "Give a .py file, and have its setup read any data."
            )
        with open(path, "rb") as file:
            return compile(file.read(), path, "exec", dont_inherit=True)
    except OSError as error:
        raise InvalidScenarioError(f"Cannot read {label}: {error.strerror}.") from None
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        text = f"\n    {error.text.strip()}" if error.text else ""
        raise InvalidScenarioError(
            f"{label}{line} has a syntax error: {error.msg}.{text}"
        ) from None
    except ValueError:
        raise InvalidScenarioError(f"{label} is not Python source. Give a .py file.") from None


def load_file(path: str, label: str) -> ModuleType:
    code = _compile(path, label)
    name, suffix = os.path.splitext(os.path.basename(path))
    is_importable = suffix == ".py" and "." not in name and name not in sys.modules
    module = ModuleType(name if is_importable else other_name(path))
    module.__file__ = path
    sys.path.insert(0, os.path.dirname(path))
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module


def load_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the package exists, and one of its own imports failed
        spec = None
    if spec is None:
        raise InvalidScenarioError(
            f"{name} is neither a file nor a module that {sys.executable} can import. "
            "Check the name, or choose the interpreter with --python."
        )
    if spec.origin and spec.origin.endswith(".py"):
        _compile(spec.origin, spec.origin)
    return importlib.import_module(name)


def _set_parameters(module: ModuleType, label: str, given: Mapping[str, str]) -> None:
    from .parameters import PARAMETERS, ParameterError, convert_parameters

    try:
        values = convert_parameters(label, getattr(module, PARAMETERS, None), given)
    except ParameterError as error:
        raise InvalidScenarioError(str(error)) from None
    getattr(module, PARAMETERS).update(values)


def load_scenario(label: str, path: str | None, parameters: Mapping[str, str] | None) -> Scenario:
    """Load the file at `path`, or else the module named `label`, which is what the user typed.

    For a DJL model it is the folder, and `path` is the file that was prepared from it.
    """
    if path and path.endswith(MODEL_SUFFIX):
        from .djl import load_model  # with logging and more, which other scenarios do not need

        return load_model(label, path)
    scenario = Scenario(load_file(path, label) if path else load_module(label), label)
    if parameters:
        _set_parameters(scenario.module, label, parameters)
    scenario.may_refuse = parameters is not None
    return scenario
