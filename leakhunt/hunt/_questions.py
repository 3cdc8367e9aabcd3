"""What is asked about a process once it has been measured, whatever ran it."""

from leakhunt.analysis._verdict import judge
from leakhunt.analysis.runtimes._dask_own import worth_asking_about
from leakhunt.analysis.shapes._suspects import find_suspects
from leakhunt.capture._inspection import Inquiry
from leakhunt.capture.probe._recorder import Recorder
from leakhunt.record._recording import Recording

_SITES_PER_SUSPECT = 8
_SUSPECTS_WITH_LINES = 24


def open_inquiry(recorder: Recorder, snapshot: Recording, notes: list[str]) -> Inquiry:
    """Scans the process for pointers to the blocks of the sites that grew."""
    growing = worth_asking_about(snapshot, find_suspects(snapshot))
    suspects = {
        site.id: suspect.blocks_per_iteration / len(suspect.sites)
        for suspect in growing
        for site in suspect.sites[:_SITES_PER_SUSPECT]
    }
    inquiry = Inquiry(recorder, snapshot, suspects, notes)
    if not inquiry.could_scan:
        notes.append(
            "The target's memory could not be scanned, so lost and held are not told apart."
        )
    return inquiry


def fill_with_source_lines(recorder: Recorder, recording: Recording) -> Recording:
    """Debug information is slow to read, so it is read for the sites that will be shown."""
    snapshot = recorder.fill(recording)
    run = judge(snapshot)
    shown = [each.sites for each in run.findings]
    shown += [each.sites for each in (*run.undecided, *run.levelled)]
    sites = [site for each in shown[:_SUSPECTS_WITH_LINES] for site in each[:_SITES_PER_SUSPECT]]
    if not sites:
        return snapshot
    recorder.stacks.add_source_lines(sites)
    return recorder.fill(recording)
