"""Watches the sites of a few leaks through the trials, in every process of a tree."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..launch.tree import Tree
from ..model.domains import CLASSES_OF, Kind, is_bytes
from ..model.recording import Frame
from ..sources import procfs
from ..sources.probe.layout import CONSTANTS
from ..sources.probe.process import ProbedProcess
from ..sources.symbols.stacks import StackReader

# A process whose GIL is held for longer is read as it stands.
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.001
_CROWDED_SAMPLES = CONSTANTS["SAMPLE_CAPACITY"] // 2

# The frames of a stack, outermost first, without what only some processes have had read.
Signature = tuple[tuple[object, ...], ...]


def signature_of(stack: Sequence[Frame]) -> Signature:
    return tuple(
        (each.function, each.offset) if each.library else (each.file, each.function, each.line)
        for each in stack
        if not each.inlined
    )


@dataclass(eq=False)
class Watched:
    """One leak, as it is recognised in any process: by the inner ends of its stacks."""

    kind: Kind
    endings: set[Signature]  # an empty one stands for every stack
    classes: set[int]  # the sizes to sample at first
    longest_life: int  # in requests, of a block that was released
    longest_life_seconds: float
    may_be_garbage: bool  # some of its sites' blocks outlive their request, and are then released

    @property
    def is_at_any_site(self) -> bool:
        return () in self.endings


def leak_of(leaks: Sequence[Watched], kind: Kind, stack: Sequence[Frame]) -> Watched | None:
    """Return the leak that has the longest ending of this stack."""
    signature = signature_of(stack)
    endings = (signature[at:] for at in range(len(signature) + 1))
    return next(
        (it for end in endings for it in leaks if it.kind == kind and end in it.endings), None
    )


class Reading(NamedTuple):
    blocks: float
    amount: float
    births_ns: NDArray[np.int64]  # of the samples that were born between two given moments
    born_blocks: float
    born_amount: float


@dataclass(eq=False)
class _Process:
    probed: ProbedProcess
    stacks: StackReader | None = None
    is_new: bool = False  # it was born during the trials
    silent_at_serial: int | None = None  # its last answer, when it failed to give the next
    leaks: dict[int, Watched | None] = field(default_factory=dict)  # by site


class Gauge:
    def __init__(
        self, tree: Tree, leaks: list[Watched], known: list[tuple[ProbedProcess, StackReader]]
    ) -> None:
        self._tree, self._leaks = tree, leaks
        self._processes = [_Process(*each) for each in known]
        self._began_ns = time.monotonic_ns()
        # What the workers that were born and have ended meanwhile had gained.
        self._ended_blocks: Counter[Watched] = Counter()
        self._ended_amounts: Counter[Watched] = Counter()
        self._orders = tree.board["trials"]

    def sample(self, classes: Collection[int], period: int) -> None:
        """From the next refresh, sample one allocation in `period` of these sizes alone."""
        self._orders["periods"][0] = period * np.isin(
            np.arange(CONSTANTS["CLASS_COUNT"]), [*classes]
        )

    def _living(self) -> list[_Process]:
        return [each for each in self._processes if procfs.is_alive(each.probed.pid)]

    @property
    def pids(self) -> list[int]:
        return [each.probed.pid for each in self._living()]

    def _header_values(self, name: str) -> list[int]:
        return [tables.header(name) for each in self._processes if (tables := each.probed.tables)]

    @property
    def dropped_samples(self) -> int:
        return sum(self._header_values("samples_dropped"))

    def refresh(self, collects_garbage: bool = False, forgets_samples: bool = False) -> None:
        """Have every process bring its tables up to date, and wait until it has."""
        self._orders["collects_garbage"] = collects_garbage
        self._orders["forgets_samples"] = forgets_samples
        self._orders["serial"] += 1
        known = {each.probed.stem for each in self._processes}
        newcomers = (each for each in self._tree.newcomers() if each.stem not in known)
        self._processes += [_Process(each, is_new=True) for each in newcomers]
        serial, deadline = int(self._orders["serial"][0]), time.monotonic() + _ANSWER_SECONDS
        for process in self._processes:
            process.probed.catch_up()
            tables = process.probed.tables
            while tables and tables.header("trials_serial") < serial:
                # One that has run another program, or has stopped recording, never answers.
                is_silent = tables.header("trials_serial") == process.silent_at_serial
                if (
                    is_silent
                    or time.monotonic() > deadline
                    or not procfs.is_alive(process.probed.pid)
                ):
                    process.silent_at_serial = tables.header("trials_serial")
                    break
                time.sleep(_POLL_SECONDS)
            process.probed.catch_up()

    def make_room(self) -> bool:
        """Empty the tables of samples if one is crowded, and say whether they were emptied."""
        tables = (each.probed.tables for each in self._living())
        is_crowded = any(len(each.live_samples()) > _CROWDED_SAMPLES for each in tables if each)
        if is_crowded:
            self.refresh(forgets_samples=True)
        return is_crowded

    def _leak_at(self, process: _Process, site: int) -> Watched | None:
        probed = process.probed
        if site not in process.leaks and probed.tables and site in probed.journal.sites:
            is_python = bool(probed.tables.header("hooks_python"))
            process.stacks = process.stacks or StackReader(probed, is_python)
            stack = process.stacks.stack_of(site)
            process.leaks[site] = leak_of(self._leaks, probed.journal.sites[site].kind, stack)
        return process.leaks.get(site)

    def _samples_of(self, process: _Process, leak: Watched) -> NDArray[np.void] | None:
        if not process.probed.tables:
            return None
        samples = process.probed.tables.live_samples()
        classes = [*leak.classes] if leak.is_at_any_site else CLASSES_OF[leak.kind]
        # An older sample may stand for many blocks, and its death would swamp a trial's gain.
        is_exact = (samples["iteration"] >= self._began_ns) | (samples["weight"] == 1)
        samples = samples[is_exact & np.isin(samples["size_class"], classes)]
        sites = np.unique(samples["site"]).tolist()
        own: NDArray[np.void] = samples[
            np.isin(samples["site"], [it for it in sites if self._leak_at(process, it) is leak])
        ]
        return own

    def read(self, leak: Watched, since_ns: int, until_ns: float = np.inf) -> Reading:
        blocks, amount = self._ended_blocks[leak], self._ended_amounts[leak]
        births, born_blocks, born_amount = [np.zeros(0, np.int64)], 0, 0
        for process in self._processes:
            if (samples := self._samples_of(process, leak)) is not None:
                blocks += int(samples["weight"].sum())
                amount += _amount_of(samples, leak.kind)
                born = samples[
                    (samples["iteration"] >= since_ns) & (samples["iteration"] < until_ns)
                ]
                births.append(born["iteration"])
                born_blocks += int(born["weight"].sum())
                born_amount += _amount_of(born, leak.kind)
        return Reading(blocks, amount, np.sort(np.concatenate(births)), born_blocks, born_amount)

    def forget_ended(self) -> None:
        """Remove the files of workers that came and went, since each has megabytes of them."""
        for process in [
            it for it in self._processes if it.is_new and not procfs.is_alive(it.probed.pid)
        ]:
            for leak in self._leaks:
                if (samples := self._samples_of(process, leak)) is not None:
                    self._ended_blocks[leak] += int(samples["weight"].sum())
                    self._ended_amounts[leak] += _amount_of(samples, leak.kind)
            self._processes.remove(process)
            self._tree.forget(process.probed)


def _amount_of(samples: NDArray[np.void], kind: Kind) -> int:
    return int((samples["weight"] * (samples["bytes"] if is_bytes(kind) else 1)).sum())
