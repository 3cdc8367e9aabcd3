"""Tells the frames of the user's own code from those of packages, runtimes and test runners."""

import re

from msgspec.structs import replace

from ..model.recording import CodePlaces, Frame, Recording
from ..paths import PICKLED_CODE_FILE
from ..runtimes.registry import RUNTIMES

# Packages, the standard library, a zipped one such as PySpark, and a package's launching script.
_INSTALLED = re.compile(
    r"/(site-packages|dist-packages)/|/lib(64)?/python3\.\d+/|\.zip/|/bin/[^/.]+$"
)
# The headers and runtimes that a compiler inlines into a program.
_COMPILERS_OWN = ("/usr/include/", "/usr/lib/", "/rustc/")


def is_own(frame: Frame, code: CodePlaces) -> bool:
    file = frame.file or ""
    if frame.library:
        return frame.library == code.program and not file.startswith(_COMPILERS_OWN)
    if file in (code.scenario_file, PICKLED_CODE_FILE):
        return True
    is_foreign = file.startswith(("<", *code.foreign_folders)) or _INSTALLED.search(file)
    return not (is_foreign or any(each.owns(frame) for each in RUNTIMES))


def with_own_code(recording: Recording) -> Recording:
    """Mark the user's frames, and cut off a test runner's, which all lie outside the test's."""
    if (code := recording.code) is None:
        return recording
    frames = [replace(each, own=True) if is_own(each, code) else each for each in recording.frames]

    def trimmed(stack: list[int]) -> list[int]:
        return stack[next((at for at, index in enumerate(stack) if frames[index].own), 0) :]

    sites = recording.sites
    if recording.harness_modules:
        sites = [replace(each, stack=trimmed(each.stack)) for each in sites]
        for site in sites:
            if found := site.inspection:
                site.inspection = replace(found, retraced_stack=trimmed(found.retraced_stack))
    return replace(recording, frames=frames, sites=sites, code=None)
