"""Runs a program under the probe with every switch off, so that it takes its own checkpoints."""

import contextlib

from leakhunt._internal.allocators.catalogue import find_allocator
from leakhunt._internal.launch.tree import Tree


@contextlib.contextmanager
def run_probed(command, allocator="system", environment=None):
    """Yields the tree and its root process, once that has exited."""
    with Tree(find_allocator(allocator), environment or {}) as tree:
        tree.start(list(map(str, command)))
        root = tree.await_probe()
        tree.wait(500, until=lambda: tree.has_exited)
        root.catch_up()
        yield tree, root
