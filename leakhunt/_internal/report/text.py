"""Names frames, and words the rates and holders that every kind of report shows."""

import os
import re
import unicodedata

from ..judge.advice import where
from ..judge.limits import first_to_its_limit
from ..model.axis import axis_of
from ..model.domains import DOMAINS
from ..model.names import short_function, short_library, short_path
from ..model.recording import Frame, Recording
from ..model.result import Finding, RunResult
from ..model.units import format_amount, format_duration

# Controls, and the marks that reverse the direction of what follows.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
CODE_SPAN = re.compile(r"`([^`]+)`")
RETENTION_TEXT = {
    "lost": "Nothing: no pointer to this memory is left, so it can never be freed",
    "garbage": "Only reference cycles, which the disabled collector never frees",
}

FrameKey = tuple[str, str, str | None, str]


def plain(text: str) -> str:
    """Escape control characters, so that a program's names cannot steer a terminal or break XML."""
    if text.isprintable():
        return text
    return "".join(
        ascii(letter)[1:-1] if unicodedata.category(letter) in _UNSAFE_CATEGORIES else letter
        for letter in text
    )


def shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def frame_position(frame: Frame) -> str:
    """Say where a frame is, as in `cache.cc:41, libcache.so`."""
    parts = [f"{os.path.basename(frame.file)}:{frame.line}"] if frame.file else []
    if frame.inlined:
        parts.append("inlined")
    elif frame.library and not frame.function.startswith(f"{frame.library}+"):
        parts.append(short_library(frame.library))
    elif frame.build_id:
        parts.append(f"build {frame.build_id[:12]}")
    return ", ".join(parts)


def frame_label(frame: Frame) -> str:
    position = frame_position(frame)
    return f"{frame.function} ({position})" if position else frame.function


def interval_text(finding: Finding) -> str:
    axis, (low, high) = axis_of(finding), finding.interval
    ends = [axis.amount(finding.kind, each) for each in (low, high)]
    if axis.is_rare(finding.kind, finding.per_iteration) and low > 0:
        ends = [f"every {axis.gap(high)}", axis.gap(low)]
        return "steady" if axis.gap(high) == axis.gap(low) else f"95%: {' to '.join(ends)}"
    return "steady" if ends[0] == ends[1] else f"95%: {' to '.join(ends)}"


def rate_text(finding: Finding) -> str:
    axis = axis_of(finding)
    text = f"{axis.rate(finding.kind, finding.per_iteration)} ({interval_text(finding)})"
    hourly = "" if axis.is_clock else f", {format_amount(finding.kind, finding.per_hour)} an hour"
    return text + hourly


def rate_figure(finding: Finding) -> tuple[str, str]:
    """Return a rate as a heading and the figure that stands under it."""
    axis, kind = axis_of(finding), finding.kind
    if axis.is_rare(kind, finding.per_iteration):
        return f"One {DOMAINS[kind].unit.removesuffix('s')} every", axis.gap(finding.per_iteration)
    return axis.period.capitalize(), axis.amount(kind, finding.per_iteration)


def top_leak_text(run: RunResult) -> str:
    """Return the rate and place of the first leak, for a table. It is empty if there is none."""
    if not run.findings:
        return ""
    top, *others = run.findings
    more = f", and {len(others)} more" if others else ""
    return axis_of(top).rate(top.kind, top.per_iteration) + where(top) + more


def held_by_text(finding: Finding) -> str | None:
    if finding.holder:
        return " → ".join(finding.holder)
    if finding.pointers_from:
        return "Pointers in " + "; ".join(finding.pointers_from)
    return RETENTION_TEXT.get(finding.retention or "")


def limit_amount(leak: Finding) -> str:
    return format_amount(leak.kind, leak.limit or 0)


def limit_text(run: RunResult, leak: Finding) -> str | None:
    """Say when a limit would be reached, if this leak reaches one before any other does."""
    if not (first := first_to_its_limit(run)) or first not in (leak, *leak.parts):
        return None
    time_left = format_duration(first.seconds_to_limit or 0)
    return f"{limit_amount(first)} would be reached in {time_left} at this pace"


def findings_shown(run: RunResult, count: int) -> list[Finding]:
    """Return the gravest findings, and the one that reaches a limit first."""
    return [each for at, each in enumerate(run.findings) if at < count or limit_text(run, each)]


def full_label(frame: Frame) -> str:
    """Label a frame. A Python file gets its package, since every package has an `__init__.py`."""
    if frame.library or not frame.file:
        return plain(frame_label(frame))
    return plain(f"{frame.function} ({short_path(frame.file)}:{frame.line})")


def short_label(frame: Frame) -> str:
    """Label a flamegraph's box, without the C++ signature that would crowd out the name."""
    return plain(short_function(frame)) + full_label(frame).removeprefix(plain(frame.function))


def library_of(frame: Frame) -> str | None:
    """Return a native frame's shared object, or a Python frame's installed package."""
    if frame.library or not frame.file or "-packages/" not in frame.file:
        return frame.library
    return short_path(frame.file).partition("/")[0].removesuffix(".py")


def source_of(recording: Recording, frame: Frame) -> str:
    return recording.sources.get(frame.file or "", {}).get(frame.line or 0, "").strip()


def matching_key(recording: Recording, frame: Frame) -> FrameKey:
    """Identify a frame across two runs, even if its checkout has moved or its lines shifted."""
    return frame.function, short_path(frame.file or ""), frame.library, source_of(recording, frame)


def language_of(frame: Frame) -> str:
    """Return `Python` or `Java`, or an empty string for native code and for a missing stack."""
    if frame.library or frame.function.startswith("("):
        return ""
    # A Java frame has no file, or else one in the folder that its package names.
    package = frame.function.rsplit(".", 2)[0].replace(".", "/") * (frame.function.count(".") > 1)
    folder, name = os.path.split(frame.file or "")
    is_in_package = "." in frame.function and folder == package and not name.endswith((".py", ">"))
    return "Java" if not frame.file or is_in_package else "Python"


def frame_kind(frame: Frame) -> str:
    """Classify a frame for colouring."""
    return "native" if frame.library else "own" if frame.own else "python"
