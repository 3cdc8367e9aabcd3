"""Matches a leak against the usual faults of a framework, as `runtimes/` lists them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ..model.domains import Kind
from ..model.recording import Recording
from ..model.result import Finding
from .advice import kept_text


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
    unless_frames: str = ""


def _has(pattern: str, texts: Iterable[str]) -> bool:
    return not pattern or any(map(re.compile(pattern).search, texts))


def _frame_texts(recording: Recording, finding: Finding) -> list[str]:
    """Leave out the sites with only a block or two, which may be in the finding by chance."""
    ids = set(finding.sites)
    sites = [site for site in recording.sites if site.id in ids]
    indexes = {at for site in sites if len(site.survivors.weight) > 2 for at in site.stack}
    frames = {*finding.stack, *(recording.frames[at] for at in indexes)}
    return [f"{each.function} {each.file or ''} {each.library or ''}" for each in frames]


def apply_remedies(recording: Recording, finding: Finding, remedies: Iterable[Remedy]) -> None:
    """Give the finding the cause and the advice of the first remedy that applies."""
    frames = _frame_texts(recording, finding)
    for remedy in remedies if finding.retention != "garbage" else ():
        if (
            finding.kind in remedy.kinds
            and _has(remedy.types, finding.types)
            and _has(remedy.holder, finding.holder)
            and _has(remedy.pool, [finding.pool or ""])
            and _has(remedy.frames, frames)
            and not (remedy.unless_frames and _has(remedy.unless_frames, frames))
        ):
            finding.cause, finding.advice = remedy.cause, kept_text(finding) + remedy.advice
            return
