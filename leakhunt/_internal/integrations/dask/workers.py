"""Tracks a Dask cluster's workers from the client: what each has, and what it was sent."""

import platform
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import leakhunt

from ...model.units import MIB
from ...workflows.cells.runners import Say
from . import remote
from .remote import Need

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


_ASK, SOAK = _callers()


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
