"""What the probe could not see, or could not keep, and what that leaves of a verdict."""

from msgspec.structs import replace

from leakhunt._internal.model.recording import Recording
from leakhunt._internal.model.result import RunResult

_UNSEEN_SUMMARY = "This process's heap could not be measured."
_UNSEEN_ADVICE = (
    "Run a build that takes malloc from glibc, or watch it from outside with `leakhunt attach`."
)
_FULL_SUMMARY = "No leak showed, but the probe's tables were full, so one could have been missed."
_FULL_ADVICE = "Soak with fewer blocks or mappings live at once, as with a smaller cache or batch."


def as_if_in_sight(recording: Recording) -> Recording:
    """No length would clear one that is partly out of sight, so it stops by what can be seen."""
    return replace(recording, is_unseen=False, late_samples_dropped=0)


def heed_blind_spots(recording: Recording, run: RunResult) -> None:
    if recording.samples_dropped:
        run.notes.append(
            f"The probe's tables were full: {recording.samples_dropped:,} samples were dropped. "
            "The counters are still exact, but a site's rate may be too low."
        )
    if recording.stacks_dropped:
        run.notes.append(
            f"The probe met more new stacks than it had room for: {recording.stacks_dropped:,} "
            "samples lost theirs. They are still counted, but a leak among them has no line."
        )
    if not recording.is_unseen and not recording.late_samples_dropped:
        return
    # A leak that was found stands. With it excused, a gate still cannot vouch for the rest.
    run.smallest_visible_per_iteration = run.rarest_visible_every_iterations = None
    if run.findings:
        return
    if recording.is_unseen:
        run.summary, run.advice = _UNSEEN_SUMMARY, recording.unseen_remedy or _UNSEEN_ADVICE
    elif run.verdict == "fragmentation":
        return
    elif run.verdict != "inconclusive":
        run.summary, run.advice = _FULL_SUMMARY, _FULL_ADVICE
    run.verdict = "inconclusive"
