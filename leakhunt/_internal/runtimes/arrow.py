"""Advises on Arrow's slices, and on its pool of memory."""

from ..judge.memory import IN_OWN_MAPPINGS
from ..judge.remedies import Remedy
from ..judge.runtime import Runtime, sites_in, worthwhile_bytes
from ..model.recording import Recording
from ..model.result import RunResult
from ..model.units import format_size

_REMEDIES = (
    Remedy(
        cause="Arrow tables or slices of them that are kept",
        kinds=("python",),
        types=r"^pyarrow\.lib\.",
        advice="A slice shares its parent's buffers, and keeps all of them. Keep a copy of the "
        "rows, with take() or to_pylist(), or drop the tables when you no longer need them.",
    ),
)


def _describe(recording: Recording, run: RunResult) -> None:
    for growth in (*run.levelled, *run.undecided):
        if growth.reason.endswith(IN_OWN_MAPPINGS):
            growth.reason += ", such as Arrow's pool"
    has_pool = any(site.kind == "mmap" for site in sites_in(recording, "libarrow"))
    if has_pool and run.memory and run.memory.mappings >= worthwhile_bytes(run):
        run.suggestions.append(
            f"Arrow's own pool and other mappings hold {format_size(run.memory.mappings)}. Set "
            "ARROW_DEFAULT_MEMORY_POOL=system, or call release_unused() on the pool."
        )


def _amend(run: RunResult) -> None:
    first = run.undecided[0] if run.opinions[0].rule == "undecided" else None
    is_seen = any(each.name == "Arrow" and each.live_bytes is not None for each in run.pools)
    if (
        not is_seen
        and first
        and first.kind == "mmap"
        and not first.sites
        and "mapping" in first.reason
    ):
        run.advice += (
            " If you use Arrow, ARROW_DEFAULT_MEMORY_POOL=system lets the probe see inside."
        )


RUNTIME = Runtime(describe=_describe, amend=_amend, remedies=_REMEDIES)
