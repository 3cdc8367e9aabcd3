"""The probe's hooks and tables, under the sanitizers, against a model."""

import pytest
from check_tables import ALLOCATORS, SANITIZERS, build, check
from long_cases import long_among


@pytest.mark.parametrize("sanitizer", long_among(SANITIZERS, "thread"))
def test_random_calls_are_accounted_for_with_no_fault_or_race(tmp_path, sanitizer):
    build(tmp_path, sanitizer)
    for seed, allocator in enumerate(ALLOCATORS):
        fills_tables = allocator == "glibc"
        tally = check(tmp_path, allocator, seed, 30_000, fills_tables)
        assert tally.failed_calls > 1000
        assert tally.samples_taken > 5000
        assert bool(tally.samples_dropped) == fills_tables
