"""Says when leakhunt's own collections kept down garbage that would pile up without them."""

from collections import Counter

from ..model.axis import axis_of
from ..model.recording import Recording
from ..model.units import format_size
from .advice import short_place
from .shapes.series import place_in, stack_of
from .thresholds import Rss

GARBAGE_ADVICE = (
    "Close or reuse the objects that are made there, such as a client, or break their cycles."
)


def advise_on_garbage(recording: Recording) -> list[str]:
    if recording.most_collected_bytes < Rss.LEAST_GARBAGE_BYTES:
        return []
    by_line: Counter[str] = Counter()
    for site in (each for each in recording.sites if each.collected):
        place = place_in(recording, stack_of(recording, site))
        by_line[f" from {short_place(place)}" if place else ""] += site.collected
    if not by_line:
        return []
    rate = axis_of(recording).rate("python", by_line.total() / recording.history.iteration[-1])
    return [
        f"Garbage in reference cycles{by_line.most_common(1)[0][0]} piles up at {rate} until "
        "Python's next full collection. leakhunt forced collections, which kept it under "
        f"{format_size(recording.most_collected_bytes)}. In production it can reach far more. "
        f"{GARBAGE_ADVICE}"
    ]
