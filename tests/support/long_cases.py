"""Leaves some cases of a slow test to `make check-long`, so that `make test` stays short."""

import pytest
from get_pythons import VERSIONS


def long_case(*values, **options):
    return pytest.param(*values, marks=pytest.mark.long, **options)


def long_except(values, *quick):
    assert set(quick) <= set(values)
    return [each if each in quick else long_case(each) for each in values]


def long_among(values, *slow):
    assert set(slow) <= set(values)
    return [long_case(each) if each in slow else each for each in values]


# `make test` runs the oldest and the newest Python, and glibc's allocator with one other.
each_python = pytest.mark.parametrize("version", long_except(VERSIONS, VERSIONS[0], VERSIONS[-1]))
each_allocator = pytest.mark.parametrize(
    "allocator", long_except(["system", "jemalloc", "mimalloc", "tcmalloc"], "system", "jemalloc")
)
