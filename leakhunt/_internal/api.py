"""The Python API. Settings are spelt as a plan's keys, and take what the flags take."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

import msgspec

from . import public_results as public
from .errors import ExitStatus, UsageError
from .model.result import Result
from .options.baselines import read_result
from .options.budgets import COMMAND_SETTINGS, GATE_SETTINGS, budgets_for, read_gate_settings
from .options.compare import CompareOptions, Settings
from .options.settings import Fields, options_of, read_settings, with_aliases
from .options.soak import RunOptions, SoakOptions, read_command, subject_of
from .report.comparison import comparison_screen, render_comparison_fragment
from .report.json import render_json
from .report.screen import printed_html, printed_text
from .report.terminal import result_screen
from .session.listener import Listener
from .workflows import run as run_module
from .workflows import soak as soak_module
from .workflows.cells.work import status_of
from .workflows.comparison import compare as compare_module
from .workflows.gate.gate import PlanOutcome, gate_command, is_saved_run, soak_or_gate
from .workflows.outcome import Outcome

_Path = str | os.PathLike[str]
_Command = Sequence[_Path | int]
_Amount = str | float  # such as "2GiB", or a number of bytes


# Type checkers cannot see declared options, so these repeat their keys. A test compares the two.
class _Variables(TypedDict, total=False):
    env: Mapping[str, str | int]


class _ProcessSettings(_Variables, total=False):
    param: Mapping[str, _Path | float | Sequence[str | float]]
    python: _Path
    threads: int


class _LengthSettings(_Variables, total=False):
    iterations: int
    warmup: int
    stall_timeout: str
    keep_private: bool


class _CommonSettings(_ProcessSettings, _LengthSettings, total=False):
    pass


class Side(_ProcessSettings, total=False):
    requirements: str | Sequence[str]
    allocator: str


class _CompareSettings(Side, _CommonSettings, total=False):
    pass


class _SharedSettings(TypedDict, total=False):
    allocator: str | Sequence[str]
    duration: str
    input: _Path | Sequence[_Path]
    header: str | Sequence[str]
    memory_limit: _Amount
    trigger_search: str | bool


class _SoakSettings(_CommonSettings, _SharedSettings, total=False):
    repeat: int
    check_finite: bool
    tracemalloc: bool
    memray: bool


class _RunSettings(_LengthSettings, _SharedSettings, total=False):
    url: str | Sequence[str]
    requests: _Path | Sequence[_Path]
    method: str
    concurrency: int
    judge: str | Sequence[str]
    ready_timeout: str


class _GateSettings(_SoakSettings, _RunSettings, total=False):
    max_leak: _Amount
    max_peak: _Amount
    max_steady: _Amount
    max_fds: int
    max_threads: int
    max_gpu: _Amount
    max_p99: Mapping[str, str]
    suppressions: _Path | Sequence[_Path]
    baseline: _Path


def _name(target: object) -> str:
    if not isinstance(target, str | os.PathLike):
        raise UsageError(
            f"A {type(target).__name__} cannot be soaked, since that is done in a fresh process. "
            "Give the path of a scenario's file; in a notebook, %%writefile makes one."
        )
    return str(target)


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} is {value!r}. Give a path.")
    return Path(value)


def _raise_if_interrupted(exit_status: int, folder: object) -> None:
    if exit_status == ExitStatus.INTERRUPTED:
        raise KeyboardInterrupt(f"What was measured is in {folder}.")


def _result_fields(result: Result, folder: Path) -> dict[str, Any]:
    text = render_json(result)
    return {
        "verdict": result.verdict,
        "exit_status": status_of(result),
        "folder": folder,
        "runs": msgspec.convert(msgspec.json.decode(text)["runs"], tuple[public.Run, ...]),
        "_json": text,
        "_text": lambda: printed_text(result_screen(result)),
        "_html": lambda: printed_html(result_screen(result)),
    }


def _public_result(outcome: Outcome) -> public.Result:
    result = public.Result(**_result_fields(outcome.result, outcome.folder))
    _raise_if_interrupted(result.exit_status, outcome.folder)
    return result


def soak(
    scenario: _Path, *, out: _Path | None = None, **settings: Unpack[_SoakSettings]
) -> public.Result:
    """Run a scenario many times, and say whether it leaks. See `leakhunt soak`.

    Wrong input raises `UsageError`. A workload that fails is a result, with exit status 3.
    """
    fields = read_settings(settings, options_of(SoakOptions, "plan"))
    options = SoakOptions(
        scenario=_name(scenario), out=_path("out", out) if out else None, **fields
    )
    return _public_result(soak_module.soak(options))


def _run_options(command: object, out: _Path | None, fields: Fields) -> RunOptions:
    folder = _path("out", out) if out else None
    return RunOptions(command=read_command(command), out=folder, logs_output=True, **fields)


def run(
    command: _Command, *, out: _Path | None = None, **settings: Unpack[_RunSettings]
) -> public.Result:
    """Soak a program unchanged, and judge each process. See `leakhunt run`.

    Its output goes to a log in the run folder.
    """
    known = options_of(RunOptions, "plan")
    for key in sorted(settings.keys() & COMMAND_SETTINGS.keys() - with_aliases(known).keys()):
        raise UsageError(
            f"{key} is a budget. Give it to leakhunt.gate, with the command as a list."
        )
    fields = read_settings(settings, known)
    return _public_result(run_module.run(_run_options(command, out, fields)))


def _gate_outcome(
    target: object, out: _Path | None, settings: Mapping[str, object]
) -> Outcome | PlanOutcome:
    is_command = isinstance(target, list | tuple)
    known = COMMAND_SETTINGS if is_command else GATE_SETTINGS
    for key in sorted(settings.keys() & {*COMMAND_SETTINGS, *GATE_SETTINGS} - known.keys()):
        if is_command:
            raise UsageError(f"{key} is for a scenario. Leave it out.")
        raise UsageError(f"{key} is for a command. Give the command as a list of its words.")
    fields, budget_fields = read_gate_settings(settings, Path(), known=known)
    if is_command:
        options = _run_options(target, out, fields)
        return gate_command(options, budgets_for(budget_fields, subject_of(options)))
    fields |= {"out": _path("out", out)} if out else {}
    return soak_or_gate(_name(target), fields, budget_fields, Listener())


def gate(
    target: _Path | _Command, *, out: _Path | None = None, **settings: Unpack[_GateSettings]
) -> public.GateResult:
    """Pass or fail a scenario, a saved run, a plan, or a command as a list. See `leakhunt gate`.

    The result is true only if it passed.
    """
    outcome = _gate_outcome(target, out, settings)
    decided = outcome.result.gate
    assert decided is not None
    if isinstance(target, list | tuple) or not is_saved_run(_name(target)):
        _raise_if_interrupted(decided.exit_status, outcome.folder)
    return public.GateResult(
        **_result_fields(outcome.result, outcome.folder),
        passed=decided.passed,
        checks=msgspec.convert(decided.checks, tuple[public.Check, ...], from_attributes=True),
    )


def load(path: _Path) -> public.Result:
    """Open a run folder, even of a soak that is still going, or a `result.json`."""
    path = _path("path", path)
    folder = path if path.is_dir() else path.parent
    return public.Result(**_result_fields(read_result(path), folder))


def _side(settings: Mapping[str, object]) -> Settings:
    if not isinstance(settings, Mapping):
        raise UsageError('Give a side\'s settings as a dict, such as {"allocator": "jemalloc"}.')
    return Settings(**read_settings(settings, options_of(Settings)))


def compare(
    base: _Path,
    new: _Path | None = None,
    *,
    base_settings: Side | None = None,
    new_settings: Side | None = None,
    margin: str | None = None,
    pairs: int | None = None,
    cores: int | None = None,
    one_at_a_time: bool = False,
    out: _Path | None = None,
    **settings: Unpack[_CompareSettings],
) -> public.Comparison:
    """Say whether `new` is slower, larger or leakier than `base`. See `leakhunt compare`."""
    given = {"margin": margin, "pairs": pairs, "cores": cores, **settings}
    shared = {key: given.pop(key) for key in options_of(Settings) if key in given}
    options = CompareOptions(
        base=_name(base),
        new=None if new is None else _name(new),
        settings=_side(shared),
        base_settings=_side(base_settings or {}),
        new_settings=_side(new_settings or {}),
        one_at_a_time=one_at_a_time,
        out=_path("out", out) if out else None,
        **read_settings(given, {**options_of(CompareOptions), **options_of(Settings)}),
    )
    result = compare_module.compare(options)
    if result.timing:
        _raise_if_interrupted(result.exit_status, result.folder)
    return public.Comparison(
        verdict=result.verdict,
        exit_status=result.exit_status,
        folder=Path(result.folder) if result.folder else None,
        summary=result.summary,
        metrics=msgspec.convert(result.metrics, tuple[public.Metric, ...], from_attributes=True),
        _json=render_json(result),
        _text=lambda: printed_text(comparison_screen(result)),
        _html=lambda: render_comparison_fragment(result),
    )
