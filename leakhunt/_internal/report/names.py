"""How frames and their files are named in flamegraphs, and matched between two runs."""

from leakhunt._internal.model.names import short_function, short_path
from leakhunt._internal.model.recording import Frame, Recording
from leakhunt._internal.report.text import frame_label, plain

FrameKey = tuple[str, str, str | None, str]


def full_label(frame: Frame) -> str:
    """With a Python file's package, since every package has an `__init__.py`."""
    if frame.library or not frame.file:
        return plain(frame_label(frame))
    return plain(f"{frame.function} ({short_path(frame.file)}:{frame.line})")


def short_label(frame: Frame) -> str:
    """For a box of a flamegraph, which a C++ signature would fill before it came to the name."""
    return plain(short_function(frame)) + full_label(frame).removeprefix(plain(frame.function))


def library_of(frame: Frame) -> str | None:
    """A native frame's shared object, or a Python frame's installed package."""
    if frame.library or not frame.file or "-packages/" not in frame.file:
        return frame.library
    return short_path(frame.file).partition("/")[0].removesuffix(".py")


def source_of(recording: Recording, frame: Frame) -> str:
    return recording.sources.get(frame.file or "", {}).get(frame.line or 0, "").strip()


def matching_key(recording: Recording, frame: Frame) -> FrameKey:
    """Between two runs a checkout moves and its lines shift, so neither may part two frames."""
    return frame.function, short_path(frame.file or ""), frame.library, source_of(recording, frame)


def frame_kind(frame: Frame) -> str:
    """What decides its colour."""
    return "native" if frame.library else "own" if frame.own else "python"
