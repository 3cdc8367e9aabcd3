"""Makes a Dask worker's tasks the iterations, and their prefixes the stages."""

import functools
from collections.abc import Hashable
from types import CodeType
from typing import Any

from ...marks import is_marking, mark
from ...paths import PICKLED_CODE_FILE

_MOST_FUNCTIONS = 256


class _MarkingThreads(dict[int, Hashable]):
    """Stands in for `Worker.active_threads`, where a task's own thread signs in and out.

    A stage belongs to a thread, and a WorkerPlugin hears of transitions only on the event loop.
    """

    def __init__(self, worker: Any) -> None:
        super().__init__(worker.active_threads)
        self._state = worker.state

    def __setitem__(self, thread: int, key: Hashable) -> None:
        super().__setitem__(thread, key)
        mark()
        if task := self._state.tasks.get(key):
            mark(task.prefix)

    def __delitem__(self, thread: int) -> None:
        mark("")
        super().__delitem__(thread)


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _from_file(code: CodeType, file: str) -> CodeType:
    """Return one shared copy of a task's code, since to the probe each copy is another site."""
    inner = (_from_file(each, file) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(inner))


def _restore_file_names() -> None:
    """Restore the file that cloudpickle blanks in a client's function, from its `__file__`."""
    from cloudpickle import cloudpickle

    def make_function(code: CodeType, names: dict[str, object], *rest: object) -> object:
        file = names.get("__file__") if code.co_filename == PICKLED_CODE_FILE else None
        shared = _from_file(code, file if isinstance(file, str) else code.co_filename)
        return original(shared, names, *rest)

    original: Any = getattr(cloudpickle, "_make_function", None)
    if original:
        # The worker pickles functions too, and those must load where there is no leakhunt.
        cloudpickle._make_function = functools.wraps(original)(make_function)


def dask_setup(worker: Any) -> None:
    """Mark each task as an iteration. Dask calls this for `dask worker --preload leakhunt`.

    In a nanny or a scheduler, and outside `leakhunt run`, it does nothing.
    """
    if is_marking() and hasattr(worker, "active_threads"):
        worker.active_threads = _MarkingThreads(worker)
        _restore_file_names()
