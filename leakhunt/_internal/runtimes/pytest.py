"""Tells what a test runner keeps for itself from what the test leaks."""

from ..judge.causes import holder_of
from ..judge.runtime import Runtime
from ..judge.shapes.series import Suspect
from ..model.recording import Recording

_CONTAINERS = ("collections.", "weakref.")


def _is_harness_own(recording: Recording, suspect: Suspect) -> bool:
    """Decide by the innermost holder that is not a container. Pytest reaches all else."""
    types = [step.rpartition(" (")[2] for step in holder_of(suspect)]
    owners = [name for name in types if "." in name and not name.startswith(_CONTAINERS)]
    return bool(owners) and owners[-1].startswith(tuple(recording.harness_modules))


def _review(recording: Recording, suspects: list[Suspect], notes: list[str]) -> list[Suspect]:
    return [each for each in suspects if not _is_harness_own(recording, each)]


RUNTIME = Runtime(is_in=lambda recording: bool(recording.harness_modules), review=_review)
