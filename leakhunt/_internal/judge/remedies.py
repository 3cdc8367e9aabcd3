"""Matches a leak against the usual faults of a framework, as `runtimes/` lists them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..model.axis import axis_of
from ..model.domains import Kind, is_bytes
from ..model.recording import Frame, Recording, Site
from ..model.result import Finding
from .advice import holder_name, kept_text
from .causes import Cause
from .findings import describe_cause
from .thresholds import Findings


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """One fault and its cure. It applies if every pattern that it has is found."""

    cause: str  # follows "The likely cause is"
    advice: str
    kinds: tuple[Kind, ...] = ("python", "native", "mmap")
    # In any of the leak's stacks, each frame of which reads "FUNCTION FILE LIBRARY".
    frames: str = ""
    types: str = ""
    holder: str = ""  # in the last link of the chain
    pool: str = ""  # in which it has many blocks
    retention: str = ""
    # It leaves memory in many places of a library, so that emptying any one holder is no cure.
    is_scattered: bool = False


def _has(pattern: str, texts: Iterable[str]) -> bool:
    return not pattern or any(map(re.compile(pattern).search, texts))


def _telling_sites(recording: Recording, finding: Finding) -> list[Site]:
    """Leave out the sites with only a block or two, which may be in the finding by chance."""
    ids = set(finding.sites)
    return [site for site in recording.sites if site.id in ids and len(site.survivors.weight) > 2]


def _remedy_for(
    recording: Recording, finding: Finding, remedies: Iterable[Remedy]
) -> Remedy | None:
    sites = _telling_sites(recording, finding)
    stacks = {*finding.stack, *(recording.frames[at] for site in sites for at in site.stack)}
    frames = [f"{each.function} {each.file or ''} {each.library or ''}" for each in stacks]
    fitting = (
        remedy
        for remedy in remedies
        if finding.kind in remedy.kinds
        and _has(remedy.types, finding.types)
        and _has(remedy.holder, finding.holder[-1:])
        and _has(remedy.pool, (site.pool or "" for site in sites if site.pool == finding.pool))
        and _has(remedy.retention, [finding.retention or ""])
        and _has(remedy.frames, frames)
    )
    return None if finding.retention == "garbage" else next(fitting, None)


def _other_part_text(finding: Finding, part: Finding) -> str:
    """Return a space and a sentence on a notable part that the finding's advice would not cure."""
    is_notable = part.per_iteration >= Findings.LEAST_MENTIONED_SHARE * finding.per_iteration
    if part.kind != finding.kind or not is_notable:
        return ""
    rate = axis_of(part).rate(part.kind, part.per_iteration)
    if part.holder and finding.holder and holder_name(part) != holder_name(finding):
        return f" Of this, {rate} is kept by {holder_name(part)}."
    if part.cause and part.cause != finding.cause:
        return f" Of this, {rate} is likely to be from {part.cause}."
    return ""


def apply_remedies(recording: Recording, finding: Finding, remedies: Sequence[Remedy]) -> None:
    """Give the finding and its parts the cause and the advice of the first remedy that applies."""
    for part in finding.parts:
        apply_remedies(recording, part, remedies)
    if remedy := _remedy_for(recording, finding, remedies):
        finding.cause = remedy.cause
        finding.advice = kept_text(finding) * (not remedy.is_scattered) + remedy.advice
    if not (remedy and remedy.is_scattered):
        finding.advice += "".join(_other_part_text(finding, part) for part in finding.parts)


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
