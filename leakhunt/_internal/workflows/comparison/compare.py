"""A comparison of two scenarios, of one under two settings, or of two saved runs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from leakhunt._internal.errors import UsageError
from leakhunt._internal.launch.signals import Interruption
from leakhunt._internal.model.comparison import Comparison
from leakhunt._internal.model.names import printable
from leakhunt._internal.options.compare import CompareOptions
from leakhunt._internal.report.comparison_views import render_comparison_page
from leakhunt._internal.report.json import render_json
from leakhunt._internal.session.listener import Listener
from leakhunt._internal.store.folder import MANIFEST, REPORT, RESULT, is_run_folder
from leakhunt._internal.store.saving import save_or_rescue
from leakhunt._internal.workflows.comparison.runs import compare_runs
from leakhunt._internal.workflows.comparison.scenarios import ScenarioComparison
from leakhunt._internal.workflows.outcome import fresh_folder

_LOGS = ("base.log", "new.log")


def _is_saved(source: str) -> bool:
    path = Path(source)
    return is_run_folder(path.parent if path.name in (MANIFEST, RESULT, REPORT) else path)


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """A scenario that proves to be wrong as written leaves nothing behind."""
    for name in (MANIFEST, RESULT, REPORT, "soaks", *_LOGS):
        if (folder / name).exists():
            raise UsageError(f"{folder} already holds {name}. Choose another --out, or remove it.")
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _LOGS[0]).touch()
        (folder / _LOGS[0]).unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield
    except UsageError:
        for name in _LOGS:
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # something else has been put there
            for each in created:
                each.rmdir()
        raise


def _save(result: Comparison, folder: Path) -> None:
    result.folder = printable(str(folder))
    reports = {RESULT: render_json(result), REPORT: render_comparison_page(result)}
    save_or_rescue(folder, {name: text.encode() for name, text in reports.items()})


def compare(options: CompareOptions, listener: Listener | None = None) -> Comparison:
    """Wrong input raises. A workload that fails is a result. Saved runs need no folder."""
    options.check()
    sources = [source for source, _ in options.sides().values()]
    saved = [source for source in sources if _is_saved(source)]
    if len(saved) == 1:
        (other,) = set(sources) - set(saved)
        problem = "is not one" if Path(other).exists() else "does not exist"
        raise UsageError(
            f"{saved[0]} is a saved run, and {other} {problem}. Give two runs, or two scenarios."
        )
    if saved:
        result = compare_runs(options)
        if options.out:
            with _claimed(options.out):
                _save(result, options.out)
        return result
    comparison = ScenarioComparison(options, listener or Listener())
    folder = options.out or fresh_folder(f"compare-{Path(sources[1]).name}")
    with _claimed(folder), Interruption() as interruption:
        result = comparison.run(folder, interruption)
        _save(result, folder)
        if trouble := comparison.trouble:
            raise type(trouble)(f"{trouble} The timings are kept in {folder}.")
    return result
