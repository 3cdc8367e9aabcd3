"""Matches a leak against the usual faults of a framework, as `runtimes/` lists them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..model.domains import Kind, is_bytes
from ..model.recording import Frame, Recording
from ..model.result import Finding
from .advice import kept_text
from .causes import Cause
from .findings import describe_cause


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One fault and its cure. It applies if every pattern that it has is found."""

    cause: str  # follows "The likely cause is"
    advice: str
    kinds: tuple[Kind, ...] = ("python", "native", "mmap")
    # In any of the leak's stacks, each frame of which reads "FUNCTION FILE LIBRARY".
    frames: str = ""
    types: str = ""
    holder: str = ""  # in any link of the chain
    pool: str = ""
    # It leaves memory in many places of a library, so that emptying any one holder is no cure.
    is_scattered: bool = False


def _has(pattern: str, texts: Iterable[str]) -> bool:
    return not pattern or any(map(re.compile(pattern).search, texts))


def _frame_texts(recording: Recording, finding: Finding) -> list[str]:
    """Leave out the sites with only a block or two, which may be in the finding by chance."""
    ids = set(finding.sites)
    sites = [site for site in recording.sites if site.id in ids]
    indexes = {at for site in sites if len(site.survivors.weight) > 2 for at in site.stack}
    frames = {*finding.stack, *(recording.frames[at] for at in indexes)}
    return [f"{each.function} {each.file or ''} {each.library or ''}" for each in frames]


def _remedy_for(
    recording: Recording, finding: Finding, remedies: Iterable[Remedy]
) -> Remedy | None:
    frames = _frame_texts(recording, finding)
    fitting = (
        remedy
        for remedy in remedies
        if finding.kind in remedy.kinds
        and _has(remedy.types, finding.types)
        and _has(remedy.holder, finding.holder)
        and _has(remedy.pool, [finding.pool or ""])
        and _has(remedy.frames, frames)
    )
    return None if finding.retention == "garbage" else next(fitting, None)


def apply_remedies(recording: Recording, finding: Finding, remedies: Iterable[Remedy]) -> None:
    """Give the finding the cause and the advice of the first remedy that applies."""
    if remedy := _remedy_for(recording, finding, remedies):
        finding.cause = remedy.cause
        finding.advice = kept_text(finding) * (not remedy.is_scattered) + remedy.advice


def _own_lines(cause: Cause) -> set[Frame]:
    """Return the outermost of the user's lines in each of its stacks."""
    lines = (next((it for it in each.stack if it.own), None) for each in cause.members)
    return {each for each in lines if each}


def join_scattered(
    recording: Recording, causes: list[Cause], remedies: Sequence[Remedy]
) -> list[Cause]:
    """Make one cause, of each kind, of a fault that leaves memory all over a library.

    It takes in what the same lines cause, and what those libraries allocate with no line of the
    user's: on threads of their own, or in stacks that were cut short.
    """
    scattered = [each for each in remedies if each.is_scattered]
    wholes: list[tuple[Cause, set[str | None]]] = []
    joined = []
    for cause in sorted(causes, key=lambda each: (not _own_lines(each), -each.rate)):
        lines = _own_lines(cause)
        makers = {it.library or it.file for each in cause.members for it in each.stack[-1:]}
        is_alike = len(causes) > 1 and _remedy_for(
            recording, describe_cause(recording, cause), scattered
        )
        fitting = [
            whole
            for whole, libraries in wholes
            if (is_alike and lines & _own_lines(whole) and cause.kind == whole.kind)
            or (not lines and makers & libraries and is_bytes(cause.kind) and is_bytes(whole.kind))
        ]
        if whole := max(fitting, key=lambda each: each.kind == cause.kind, default=None):
            whole.members += cause.members
            whole.absorbed += cause.absorbed
            continue
        joined.append(cause)
        if is_alike:
            frames = (recording.frames[at] for site in cause.sites for at in site.stack)
            wholes.append((cause, {each.library or each.file for each in frames}))
    return joined
