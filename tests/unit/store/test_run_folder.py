"""A run folder stays small, however long the run."""

import numpy as np

from leakhunt._internal.sources.probe.history import MOST_CHECKPOINTS, Level, ThinnedHistory
from leakhunt._internal.sources.probe.layout import STRUCTS


def test_a_long_history_is_thinned_evenly_and_keeps_its_floors():
    history = ThinnedHistory()
    for window in range(3000):
        checkpoint = np.zeros(1, STRUCTS["checkpoint"])
        checkpoint["iteration"] = 10 * window
        floor = 0 if window == 1234 else window
        history.add(checkpoint[0], {7: Level(window, 1, floor, 0)})
    at = history.to_record({}, {}).iteration
    assert (len(at), at[0], at[-1]) == (MOST_CHECKPOINTS, 0, 29_990)
    assert np.diff(at).max() < 0.02 * at[-1]
    levels = history.site_levels()[7]
    assert levels.live == [each // 10 for each in at]
    assert levels.floor[np.searchsorted(at, 12_340)] == 0


def test_what_a_search_left_resident_counts_again_as_the_program_fills_it():
    """The search leaves 50 free bytes resident, so RSS stands still while live bytes gain 50."""
    history = ThinnedHistory()
    for window, (live, rss) in enumerate([(0, 100), (10, 110), (10, 160), (40, 160), (90, 190)]):
        checkpoint = np.zeros(1, STRUCTS["checkpoint"])
        checkpoint["iteration"], checkpoint["ends_pause"] = window, window == 2
        checkpoint["totals"]["bytes"][0, 4], checkpoint["rss_anonymous"] = live, rss
        history.add(checkpoint[0], {})
    assert history.to_record({}, {}).rss == [100, 110, 110, 140, 190]
    assert history.paused_rss == 0


def test_blocks_of_a_pause_that_are_freed_later_leave_no_count_below_zero():
    history = ThinnedHistory()
    for window, blocks in enumerate([30, 30, 330, 1, 5]):
        checkpoint = np.zeros(1, STRUCTS["checkpoint"])[0]
        checkpoint["iteration"], checkpoint["ends_pause"] = window, window == 2
        checkpoint["totals"]["blocks"][83] = blocks
        history.add(checkpoint, {})
    assert [each["totals"]["blocks"][83] for each in history.checkpoints] == [30, 30, 30, 0, 4]
