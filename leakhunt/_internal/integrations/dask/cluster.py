"""Runs cells as tasks on a Dask cluster, whose scheduler places them and runs a lost one again."""

import contextlib
import os
import pickle
import platform
import re
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import leakhunt

from ...allocators.catalogue import (
    SYSTEM,
    canonical_name,
    is_library_path,
    profiles,
    tunings,
    user_tunings_file,
)
from ...errors import LeakhuntError, UsageError
from ...model.units import MIB, format_duration, format_size
from ...options.soak import SoakOptions
from ...store.folder import MANIFEST, MEMRAY_CAPTURE, OUTPUT_LOG, PROCESSES, RECORDING, replace_file
from ...workflows.cells.files import MOST_SENT_BYTES, MOST_SENT_FILES, CellFiles
from ...workflows.cells.runners import CellEnding, CellRunner, PlannedCell, RunContext, Say
from . import remote
from .remote import CellJob, Need, Reply

_POLL_SECONDS = 0.1
# A cell that has lost this many workers is likely what ends them.
_MOST_SENDINGS = 4
# Nothing else is taken from a worker, least of all a path that leads out of the cell's folder.
_RUN_FILE = re.compile(
    rf"{MANIFEST}|{MEMRAY_CAPTURE}|{PROCESSES}/\d+-\d+/({RECORDING}|{OUTPUT_LOG})"
)
# All that is sent passes through the scheduler's memory, and then through each worker's.
_MESSAGE_BYTES = 16 * MIB
# A worker that is asked about an interpreter or sent a message answers well within this.
_ANSWER_SECONDS = 120
_LEAKHUNT = Need("leakhunt", leakhunt.__version__)


def _callers() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Define the remote calls as local functions, which unpickle where there is no leakhunt."""
    module = remote.__name__

    async def ask(name: str, *arguments: object, dask_worker: object = None) -> object:
        import asyncio

        return await asyncio.to_thread(
            lambda: resolve_name(f"{module}:{name}")(dask_worker, *arguments)
        )

    def soak(*arguments: object) -> object:
        return resolve_name(f"{module}:run_job")(*arguments)

    return ask, soak


_ASK, _SOAK = _callers()


def _host(address: str) -> str:
    return address.rpartition(":")[0]


def _messages(files: Mapping[str, Path]) -> Iterator[list[tuple[str, int, bytes]]]:
    pieces, held_bytes = [], 0
    for digest, path in files.items():
        with path.open("rb") as file:
            offset = 0
            while (content := file.read(_MESSAGE_BYTES)) or not offset:
                pieces.append((digest, offset, content))
                offset += len(content) or 1
                held_bytes += len(content)
                if held_bytes >= _MESSAGE_BYTES:
                    yield pieces
                    pieces, held_bytes = [], 0
    if pieces:
        yield pieces


class Workers:
    """Tracks the cluster's workers from the client: what each has, and what it was sent."""

    def __init__(self, client: Any, say: Say) -> None:
        self.run_name = f"leakhunt-{secrets.token_hex(8)}"
        self.present: set[str] = set()
        self.sharing_a_host: set[str] = set()  # with another worker, at any time
        self._client, self._say = client, say
        self._lacks: dict[str, dict[Need, str | None]] = defaultdict(dict)
        self._stored: dict[str, set[str]] = defaultdict(set)

    def refresh(self) -> None:
        before = self.present
        self.present = set(self._client.nthreads(callback_timeout=_ANSWER_SECONDS))
        hosts = Counter(map(_host, self.present))
        self.sharing_a_host |= {each for each in self.present if hosts[_host(each)] > 1}
        for address in sorted(before - self.present):
            self._say(f"The worker {address} was lost. Any cell that it had runs again.")
            self.forget(address)

    def forget(self, address: str) -> None:
        self._lacks.pop(address, None)
        self._stored.pop(address, None)

    def _run(self, addresses: Collection[str], *call: object) -> dict[str, Any]:
        """Call a function on workers, and return each one's answer or exception."""
        if not addresses:
            return {}
        options = {"on_error": "return", "callback_timeout": _ANSWER_SECONDS}
        return dict(self._client.run(*call, workers=list(addresses), **options))

    def _ask_for_leakhunt(self, addresses: set[str]) -> dict[str, str | None]:
        """Find why workers cannot run this leakhunt, using only the standard library at first."""
        lacks: dict[str, str | None] = {}
        ours = platform.python_version().rpartition(".")[0]
        for address, found in self._run(addresses, platform.python_version).items():
            if isinstance(found, str) and found.rpartition(".")[0] != ours:
                lacks[address] = f"It has Python {found}, and Dask needs this one's {ours}."
        versions = self._run(addresses - lacks.keys(), resolve_name, "leakhunt:__version__")
        for address, found in versions.items():
            if isinstance(found, ImportError | AttributeError):
                lacks[address] = "leakhunt is not installed there."
            elif isinstance(found, str) and found != _LEAKHUNT.name:
                lacks[address] = f"It has leakhunt {found}, and this is {_LEAKHUNT.name}."
        return lacks | self._ask(addresses - lacks.keys(), _LEAKHUNT)

    def _ask(self, addresses: set[str], need: Need) -> dict[str, str | None]:
        return {
            address: f"It could not answer: {found!r}." if isinstance(found, Exception) else found
            for address, found in self._run(addresses, _ASK, "find_missing", *need).items()
        }

    def fit_for(self, needs: Collection[Need]) -> set[str]:
        """Return the workers that meet the needs. Tell the user once of each that does not."""
        fit = self.present
        for need in (_LEAKHUNT, *needs):
            new = {address for address in fit if need not in self._lacks[address]}
            found = self._ask_for_leakhunt(new) if need == _LEAKHUNT else self._ask(new, need)
            for address, lack in sorted(found.items()):
                self._lacks[address][need] = lack
                if lack:
                    which = "cells" if need == _LEAKHUNT else f"cells that need {need.name}"
                    self._say(f"The worker {address} gets no {which}. {lack}")
            fit = {address for address in fit if self._lacks[address].get(need, "") is None}
        return fit

    def supply(
        self, addresses: set[str], files: Mapping[str, Path], is_wanted: Callable[[], bool]
    ) -> set[str]:
        """Send each worker the files that it lacks, and return the workers that have them all."""
        groups: dict[frozenset[str], set[str]] = defaultdict(set)
        for address in addresses:
            groups[frozenset(files.keys() - self._stored[address])].add(address)
        for digests, group in groups.items():
            for pieces in _messages({digest: files[digest] for digest in digests}):
                if not is_wanted():
                    return set()
                answers = self._run(group, _ASK, "store", self.run_name, pieces)
                for address in [each for each in group if answers.get(each, "no answer")]:
                    group.remove(address)
                    lack = f"It could not store the files: {answers.get(address)!r}."
                    self._lacks[address][_LEAKHUNT] = lack
                    self._say(f"The worker {address} gets no more cells. {lack}")
            for address in group:
                self._stored[address] |= digests
        return set().union(*groups.values())

    def clear(self) -> None:
        self._run(self.present & self._stored.keys(), _ASK, "clear", self.run_name)


class _SentCell(NamedTuple):
    cell: PlannedCell
    future: Any
    workers: set[str]  # those that may run it


def _python_of(options: SoakOptions) -> str | None:
    """Return the interpreter for a worker: an absolute path, or a name for it to look up."""
    python = options.python
    is_path = python and ("/" in python or os.path.isdir(python))
    return os.path.abspath(os.path.expanduser(python)) if python and is_path else python


def _allocator_needs(name: str) -> list[Need]:
    base = tuning.allocator if (tuning := tunings().get(name)) else name
    return [] if is_library_path(name) else [Need("allocator", canonical_name(base))]


def _unpack(reply: Reply, folder: Path) -> None:
    for name in filter(_RUN_FILE.fullmatch, reply.files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(folder / name, reply.files[name])


class Cluster(CellRunner):
    runs_in_turn = False

    def __init__(self, client: Any, workers: Workers, jobs: int | None, patience: float) -> None:
        super().__init__()
        self._client, self._workers = client, workers
        self._jobs, self._patience_seconds = jobs, patience
        self._files = CellFiles()
        self._needs: dict[str, list[Need]] = {}
        self._waiting: list[PlannedCell] = []
        self._running: list[_SentCell] = []
        self._sendings: Counter[str] = Counter()
        self._is_side_by_side = False

    def allocators_for(self, options: SoakOptions, say: Say) -> list[str]:
        names = []
        for name in options.allocators or [SYSTEM]:
            if name.lower() == "all":
                known = (*profiles(), *tunings())
                names += [each for each in known if self._workers.fit_for(_allocator_needs(each))]
            else:
                names.append(canonical_name(name))
        return list(dict.fromkeys(names))

    def check(self, cells: list[PlannedCell]) -> None:
        for cell in cells:
            python, groups = _python_of(cell.soak_options), self._files.groups(cell)
            staying = [each for each in groups if each.stays and not each.is_guess]
            large = [Need("path", str(path)) for each in staying for path in each.paths]
            self._needs[cell.folder] = needs = [
                *_allocator_needs(cell.allocator),
                *([Need("python", python)] if python else []),
                *large,
            ]
            if not self._workers.fit_for(needs):
                remedy = "Give a worker what it lacks, or leave that cell out."
                if not self._workers.fit_for(large):
                    remedy = (
                        f"A file or folder of over {format_size(MOST_SENT_BYTES)} or "
                        f"{MOST_SENT_FILES:,} files must be on the workers, at the same path."
                    )
                raise UsageError(f"No worker can run {cell.label}. {remedy}")

    def _job_for(self, cell: PlannedCell) -> CellJob:
        groups, tunings_file = self._files.groups(cell), user_tunings_file()
        allocator = os.path.expanduser(cell.allocator)
        options = replace(
            cell.soak_options, python=_python_of(cell.soak_options), allocators=(allocator,)
        )
        return CellJob(
            replace(cell, options=options),
            Path.cwd(),
            named=[path for each in groups if not each.stays for path in each.paths],
            files={
                file: (digest, file.stat().st_mode & 0o777)
                for each in groups
                if not each.stays
                for file, digest in each.files.items()
            },
            staying=[path for each in groups if each.stays for path in each.paths],
            tunings=tunings_file.read_bytes() if tunings_file.is_file() else b"",
        )

    def _send(self, cell: PlannedCell, fit: set[str], context: RunContext) -> None:
        job = self._job_for(cell)
        files = {digest: file for file, (digest, _) in job.files.items()}
        if fit := self._workers.supply(fit, files, lambda: not context.interruption.count):
            run_name, sendings = self._workers.run_name, self._sendings
            sendings[cell.folder] += 1
            key = f"{run_name}-{sendings.total()}"
            future = self._client.submit(
                _SOAK, run_name, pickle.dumps(job), key=key, workers=sorted(fit)
            )
            self._waiting.remove(cell)
            self._running.append(_SentCell(cell, future, fit))
            context.announce(cell)

    def _send_waiting(self, context: RunContext) -> Iterator[CellEnding]:
        """Send at most one cell a worker. Dask would give several to one with many threads."""
        most = min(len(self._workers.fit_for([])), self._jobs or len(self._workers.present))
        for cell in self._waiting.copy():
            if len(self._running) >= most or context.interruption.count:
                return
            fit = self._workers.fit_for(self._needs[cell.folder])
            rivals = sum(each.workers & self._workers.present <= fit for each in self._running)
            try:
                if rivals < len(fit):
                    self._send(cell, fit, context)
            except (FileNotFoundError, PermissionError) as error:
                self._waiting.remove(cell)
                yield CellEnding(
                    cell, UsageError(f"Cannot send {error.filename}: {error.strerror}.")
                )

    def _collect(self, sent: _SentCell, context: RunContext) -> Iterator[CellEnding]:
        cell, future = sent.cell, sent.future
        if future.status == "error":
            yield CellEnding(cell, LeakhuntError(f"Dask could not run it: {future.exception()}"))
            return
        reply: Reply | None = None
        if future.status == "finished":
            # If its worker has just been lost, Dask would wait for it to be run again.
            with contextlib.suppress(TimeoutError):
                reply = pickle.loads(future.result(timeout=self._patience_seconds))
        future.cancel()
        if reply and (reply.files or reply.error):
            try:
                _unpack(reply, context.folder / cell.folder)
            except OSError as error:
                problem = f"Cannot store its run in {context.folder}: {error.strerror}."
                yield CellEnding(cell, LeakhuntError(f"{problem} Mend that, and use --resume."))
                return
            is_contended = self._is_side_by_side and reply.worker in self._workers.sharing_a_host
            yield CellEnding(cell, reply.error, is_contended, reply.host)
        elif self._sendings[cell.folder] >= _MOST_SENDINGS:
            yield CellEnding(cell, LeakhuntError(f"It lost its worker {_MOST_SENDINGS} times."))
        else:
            self._workers.forget(reply.worker if reply else "")
            self._waiting.insert(0, cell)

    def _run_all(self, context: RunContext) -> Iterator[CellEnding]:
        last_busy = time.monotonic()
        while self._waiting or self._running:
            is_interrupted = context.interruption.count
            self._workers.refresh()
            for sent in self._running.copy():
                if sent.future.done() or not sent.workers & self._workers.present:
                    yield from self._collect(sent, context)
                    self._running.remove(sent)
            if is_interrupted:
                return
            yield from self._send_waiting(context)
            if self._running or not self._waiting:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > self._patience_seconds:
                waited = format_duration(self._patience_seconds)
                raise TimeoutError(f"no worker that can run it came in {waited}")
            time.sleep(_POLL_SECONDS)

    def run(self, cells: list[PlannedCell], context: RunContext) -> Iterator[CellEnding]:
        self._waiting = cells.copy()
        self._is_side_by_side = len(cells) > 1 and self._jobs != 1
        try:
            yield from self._run_all(context)
        except (OSError, CancelledError) as error:
            problem = f"The cluster was lost: {str(error) or 'it did not answer'}."
            for cell in (*(each.cell for each in self._running), *self._waiting):
                yield CellEnding(cell, LeakhuntError(f"{problem} Run it again with --resume."))


@contextlib.contextmanager
def connect(address: str, jobs: int | None, say: Say) -> Iterator[Cluster]:
    """Connect to a scheduler. Leaving the `with` cancels the cells that are still running."""
    try:
        import dask
        import distributed
        from dask.utils import parse_timedelta
    except ImportError:
        raise UsageError(
            "--scheduler needs dask.distributed. Install leakhunt with its `dask` extra."
        ) from None
    patience = float(parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")))
    remedy = "Give the address that `dask scheduler` prints, such as tcp://10.0.0.5:8786."
    if not address.strip():  # Dask would start a cluster of its own
        raise UsageError(f"--scheduler is empty. {remedy}")
    new_client: Any = distributed.Client
    try:
        client = new_client(address, timeout=patience, set_as_default=False, name="leakhunt")
    except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise UsageError(
            f"Cannot reach a Dask scheduler at {address} ({error}). {remedy}"
        ) from None
    with contextlib.closing(client):
        workers = Workers(client, say)
        try:
            client.wait_for_workers(1, timeout=patience)
        except TimeoutError:
            raise UsageError(
                f"The scheduler at {address} had no workers for {format_duration(patience)}. "
                f"Start one with `dask worker {address}`."
            ) from None
        workers.refresh()
        if not workers.fit_for([]):
            raise UsageError("No worker can be used. Install this version of leakhunt on each.")
        try:
            yield Cluster(client, workers, jobs, patience)
        finally:
            with contextlib.suppress(OSError, CancelledError):
                workers.clear()
