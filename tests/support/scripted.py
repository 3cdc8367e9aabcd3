"""Builds recordings from scripted lives of blocks, so that verdicts are tested with no process."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from leakhunt._internal.model.recording import Frame, History, Levels, Recording, Site, Survivors

NEVER = np.inf
SIZE_CLASS = 4


@dataclass
class Blocks:
    """One site's blocks: when each was born and released, its size, and the sampling period."""

    born: np.ndarray
    died: np.ndarray | float = NEVER
    size: np.ndarray | int = 64
    period: int = 1

    def __post_init__(self):
        self.born = np.asarray(self.born, float)
        self.died = np.broadcast_to(self.died, self.born.shape)
        self.size = np.broadcast_to(self.size, self.born.shape)

    def live(self, values, at):
        """The sum of `values` over the blocks that are live when each iteration in `at` begins."""
        ends = at[-1] + 1
        change = np.bincount(np.minimum(self.born + 1, ends).astype(int), values, ends + 1)
        change -= np.bincount(np.minimum(self.died + 1, ends).astype(int), values, ends + 1)
        return np.cumsum(change)[:ends].astype(int)


def _site(number, blocks, at, generator):
    weight = blocks.period * (generator.integers(blocks.period, size=len(blocks.born)) == 0)
    each_iteration = blocks.live(weight * blocks.size, at)
    live, end = each_iteration[at], at[-1]
    floor = [0, *(each_iteration[a : b + 1].min() for a, b in pairwise(at))]
    records = np.flatnonzero(np.diff(np.maximum.accumulate(each_iteration), prepend=-1))
    moved = np.flatnonzero((np.diff(live, prepend=0) != 0) | (floor != live))
    kept = (weight > 0) & (blocks.died >= end) & (blocks.born < end)
    released = (weight > 0) & (blocks.died < end)
    return Site(
        id=number,
        kind="native",
        stage="step",
        stack=[number],
        levels=Levels(
            checkpoint=moved.tolist(),
            live=live[moved].tolist(),
            blocks=blocks.live(weight, at)[at][moved].tolist(),
            floor=np.array(floor)[moved].tolist(),
            high_iteration=(records[records.searchsorted(at[moved], "right") - 1] - 1).tolist(),
        ),
        survivors=Survivors(
            iteration=blocks.born[kept].astype(int).tolist(),
            amount=blocks.size[kept].astype(int).tolist(),
            weight=weight[kept].tolist(),
            size_class=[SIZE_CLASS] * int(kept.sum()),
        ),
        oldest_death_iterations=int((blocks.died - blocks.born)[released].max(initial=0)),
    )


def record(iterations, *sites, seed=0, slack=0, **facts):
    """Site n is on line n + 1 of app.py. `slack` is what the allocator comes to hold."""
    generator = np.random.default_rng(seed)
    spread = np.cumsum(generator.uniform(0.7, 1.3, 96))
    opening = 1.5 ** np.arange(np.log(max(2, iterations / 96)) / np.log(1.5))
    at = np.unique(np.round([0, *opening, *(spread / spread[-1] * iterations)]).astype(int))
    blocks = 1000 + sum((each.live(np.ones(len(each.born)), at)[at] for each in sites), 0 * at)
    live = 64_000 + sum((each.live(each.size, at)[at] for each in sites), 0 * at)
    held = live + slack * (at > iterations / 3)
    history = History(
        iteration=at.tolist(),
        seconds=(at / 1000).tolist(),
        cpu_seconds=(at / 1000).tolist(),
        rss=(held + 10_000_000).tolist(),
        rss_anonymous=held.tolist(),
        pymalloc_pools=[0] * len(at),
        mappings_resident=[0] * len(at),
        stacks_resident=[0] * len(at),
        allocator_held=held.tolist(),
        dense=[False] * len(at),
        class_blocks={SIZE_CLASS: blocks.tolist()},
        class_bytes={SIZE_CLASS: live.tolist()},
    )
    return Recording(
        **{"allocator": "system", "pid": 1, "status": "completed"} | facts,
        history=history,
        frames=[Frame("step", "app.py", line + 1, own=True) for line in range(len(sites))],
        sites=[_site(number, each, at, generator) for number, each in enumerate(sites)],
    )


def leak(iterations, every=1, start=0, **how):
    return Blocks(np.arange(start, iterations, every), **how)


def ring(iterations, capacity, **how):
    return Blocks(np.arange(iterations), np.arange(iterations) + capacity, **how)


def sawtooth(iterations, period_iterations, **how):
    born = np.arange(iterations)
    return Blocks(born, (born // period_iterations + 1) * period_iterations - 1, **how)


def vocabulary(iterations, keys, generator, **how):
    drawn = generator.integers(keys, size=iterations)
    return Blocks(np.sort(np.unique(drawn, return_index=True)[1]), **how)


def replaced_buffer(born, size):
    return Blocks(born, [*born[1:], NEVER], size)


def look_at(stopper, run, seconds=10):
    """Return the stopper's reason to stop at this look, if it has one."""
    stopper.take_look(run, seconds)
    return stopper.answer(run, seconds)
