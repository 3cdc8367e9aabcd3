"""The moment of highest RSS, and the lines that held the memory then."""

from collections import defaultdict

from leakhunt.analysis.shapes._series import Route, place_in, route_of, stack_of
from leakhunt.record._recording import Recording, Site
from leakhunt.record._result import PeakHolder, PeakMoment

_HOLDERS_KEPT = 5
_LEAST_SHARE = 0.02


def describe_peak(recording: Recording) -> PeakMoment:
    by_line: dict[Route, list[Site]] = defaultdict(list)
    for site in recording.sites:
        if site.live_at_peak > 0:
            by_line[route_of(recording, site)].append(site)
    peak = recording.peak
    holders = []
    for sites in by_line.values():
        # A library may reserve far more than it touches, so a mapping counts for no more than
        # all mappings ever had resident, or than the peak stood above every checkpoint.
        unseen = peak.rss - max(recording.history.rss, default=0)
        most_mapped = max(recording.history.mappings_resident, default=0) + max(0, unseen)
        amounts = [
            min(site.live_at_peak, most_mapped if site.kind == "mmap" else peak.rss)
            for site in sites
        ]
        lead = sites[amounts.index(max(amounts))]
        stack = stack_of(recording, lead)
        if (amount := min(sum(amounts), peak.rss)) >= _LEAST_SHARE * peak.rss:
            holders.append(
                PeakHolder(
                    amount=amount,
                    kind=lead.kind,
                    stage=lead.stage,
                    stack=stack,
                    place=place_in(recording, stack),
                )
            )
    holders.sort(key=lambda holder: -holder.amount)
    iteration = peak.iteration if peak.stage != "setup" else None
    return PeakMoment(
        rss=peak.rss, stage=peak.stage, iteration=iteration, holders=holders[:_HOLDERS_KEPT]
    )
