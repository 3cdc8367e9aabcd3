"""The options of a gate. Each sets a field of `Budgets`, which the judge checks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.judge.gate.budgets import Budgets, parse_rules
from leakhunt._internal.judge.latency import STAGES
from leakhunt._internal.model.names import printable
from leakhunt._internal.model.units import parse_rate
from leakhunt._internal.options import settings
from leakhunt._internal.options.baselines import Baseline, read_result
from leakhunt._internal.options.settings import COUNT, SIZE, Fields, Folder, Option, ValueType
from leakhunt._internal.options.soak import SoakOptions
from leakhunt._internal.user_files import MOST_TYPED_BYTES, nearest, read_text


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


def _read_baseline(value: object, folder: Folder) -> Baseline:
    return Baseline(read_result(Path(settings.path_from(folder or Path(), value))))


def _budget(key: str, field: str, value_type: ValueType, help: str) -> tuple[str, Option]:
    return key, Option(value_type, help, key=key, field=field)


BUDGETS = dict(
    [
        _budget(
            "max_leak",
            "leak_rate",  # two fields, which `budgets_for` sets
            settings.one("RATE", parse_rate),
            "Allow this much an iteration (64B) or an hour (10MiB/h). Default: none.",
        ),
        _budget("max_peak", "peak_rss_bytes", SIZE, "Fail if RSS ever exceeds this."),
        _budget("max_steady", "steady_rss_bytes", SIZE, "Fail if RSS settles above this."),
        _budget("max_fds", "descriptors", COUNT, "Fail if more descriptors are open."),
        _budget("max_threads", "threads", COUNT, "Fail if more threads are running."),
        _budget("max_gpu", "peak_gpu_bytes", SIZE, "Fail if GPU memory ever exceeds this."),
        _budget(
            "max_p99",
            "p99_seconds",
            ValueType("STAGE=TIME", _read_p99_of_scenario, is_many=True),
            "Fail if a stage's p99 exceeds this, as in infer=20ms. May be repeated.",
        ),
        _budget(
            "suppressions",
            "suppressions",
            ValueType("FILE", _read_suppressions, is_many=True),
            "Excuse the leaks that its leak: rules name. May be repeated.",
        ),
        _budget(
            "baseline",
            "baseline",
            ValueType("RUN", _read_baseline),
            "Excuse the leaks of this run folder or result.json, unless they got worse.",
        ),
    ]
)
# A command names its own stages.
COMMAND_BUDGETS = BUDGETS | {
    "max_p99": replace(BUDGETS["max_p99"], type=ValueType("STAGE=TIME", _read_p99, is_many=True))
}
# What a plan, a marker or `leakhunt.gate` may set.
GATE_SETTINGS = {**settings.with_aliases(settings.options_of(SoakOptions, "plan")), **BUDGETS}


def budgets_for(fields: Fields, scenario: str, name: str = "") -> Budgets:
    """Make the budgets of one scenario, whose `name` or file picks its runs from a baseline."""
    fields = fields.copy()
    per_iteration, per_hour = fields.pop("leak_rate", (None, None))
    if baseline := fields.get("baseline"):
        fields["baseline"] = baseline.runs_of(scenario, name or scenario)
    return Budgets(leak_bytes_per_iteration=per_iteration, leak_bytes_per_hour=per_hour, **fields)


def read_gate_settings(
    given: Mapping[str, object], folder: Path, label: Callable[[str], str] = str
) -> tuple[Fields, Fields]:
    """Return the fields of `SoakOptions` and those of `Budgets`, from a mixture of their keys."""
    budgets = {key: value for key, value in given.items() if key in BUDGETS}
    others = {key: value for key, value in given.items() if key not in BUDGETS}
    return (
        settings.read_settings(others, GATE_SETTINGS, folder, label),
        settings.read_settings(budgets, GATE_SETTINGS, folder, label),
    )
