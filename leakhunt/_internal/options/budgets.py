"""The options of a gate. Each sets a field of `Budgets`, which the judge checks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError
from ..judge.gate.budgets import Budgets, parse_rules
from ..judge.latency import STAGES
from ..model.names import printable
from ..model.units import parse_rate
from ..user_files import MOST_TYPED_BYTES, nearest, read_text
from . import settings
from .baselines import baseline_runs, read_result
from .settings import COUNT, SIZE, Fields, Folder, Option, Options, ValueType
from .soak import RunOptions, SoakOptions


def _read_p99(value: object, folder: Folder) -> dict[str, float]:
    table = settings.read_table(value, "infer=20ms")
    return {name.strip(): settings.DURATION.read(each, folder) for name, each in table.items()}


def _read_p99_of_scenario(value: object, folder: Folder) -> dict[str, float]:
    budgets = {stage.lower(): seconds for stage, seconds in _read_p99(value, folder).items()}
    for stage in budgets.keys() - set(STAGES):
        raise UsageError(f"No stage is named {stage!r}. Did you mean {nearest(stage, STAGES)}?")
    return budgets


def _read_suppressions(value: object, folder: Folder) -> tuple[object, ...]:
    rules = []
    for file in (settings.path_from(folder or Path(), each) for each in settings.listed(value)):
        rules += parse_rules(read_text(Path(file), MOST_TYPED_BYTES), printable(file))
    return tuple(rules)


def _read_baseline(value: object, folder: Folder) -> object:
    return read_result(Path(settings.path_from(folder or Path(), value)))


_DECLARED = {
    "max_leak": Option(
        settings.one("RATE", parse_rate),
        "Allow leaks of up to this much an iteration (64B) or an hour (10MiB/h). By default, any "
        "leak fails.",
        field="leak_rate",  # `budgets_for` makes two fields of it
    ),
    "max_peak": Option(SIZE, "Fail if RSS ever exceeds this.", field="peak_rss_bytes"),
    "max_steady": Option(SIZE, "Fail if RSS settles above this.", field="steady_rss_bytes"),
    "max_fds": Option(COUNT, "Fail if more descriptors are open.", field="descriptors"),
    "max_threads": Option(COUNT, "Fail if more threads are running.", field="threads"),
    "max_gpu": Option(SIZE, "Fail if GPU memory ever exceeds this.", field="peak_gpu_bytes"),
    "max_p99": Option(
        ValueType("STAGE=TIME", _read_p99_of_scenario, is_many=True),
        "Fail if a stage's p99 exceeds this, as in infer=20ms. May be repeated.",
        field="p99_seconds",
    ),
    "suppressions": Option(
        ValueType("FILE", _read_suppressions, is_many=True),
        "Do not fail on leaks that match a leak: rule in this file. May be repeated.",
    ),
    "baseline": Option(
        ValueType("RUN", _read_baseline),
        "Do not fail on the leaks in this run folder or result.json, unless they got worse.",
    ),
}
BUDGETS = {key: replace(each, key=key, field=each.field or key) for key, each in _DECLARED.items()}
# A command names its own stages.
COMMAND_BUDGETS = BUDGETS | {
    "max_p99": replace(BUDGETS["max_p99"], type=ValueType("STAGE=TIME", _read_p99, is_many=True))
}
# What a plan, a marker or `leakhunt.gate` may set, for a scenario and for a command.
GATE_SETTINGS = {**settings.with_aliases(settings.options_of(SoakOptions, "plan")), **BUDGETS}
COMMAND_SETTINGS = {
    **settings.with_aliases(settings.options_of(RunOptions, "plan")),
    **COMMAND_BUDGETS,
}


def budgets_for(fields: Fields, scenario: str, name: str = "") -> Budgets:
    """Make the budgets of one scenario, whose `name` or file picks its runs from a baseline."""
    fields = fields.copy()
    per_iteration, per_hour = fields.pop("leak_rate", (None, None))
    if baseline := fields.get("baseline"):
        fields["baseline"] = baseline_runs(baseline, scenario, name or scenario)
    return Budgets(leak_bytes_per_iteration=per_iteration, leak_bytes_per_hour=per_hour, **fields)


def read_gate_settings(
    given: Mapping[str, object],
    folder: Path,
    label: Callable[[str], str] = str,
    known: Options = GATE_SETTINGS,
) -> tuple[Fields, Fields]:
    """Return the fields of the options and those of `Budgets`, from a mixture of their keys."""
    budgets = {key: value for key, value in given.items() if key in BUDGETS}
    others = {key: value for key, value in given.items() if key not in BUDGETS}
    return (
        settings.read_settings(others, known, folder, label),
        settings.read_settings(budgets, known, folder, label),
    )
