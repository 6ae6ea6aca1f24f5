"""The sums behind full batches, the division of workers, and an async step's permits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_rig.pipeline.scheduling.division import rate_of, share_out
from dask_rig.pipeline.scheduling.permits import Permits
from dask_rig.pipeline.spans import partitions_for_full_batches

examples = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("sizes", "at_most", "count"),
    [
        ([4], 500, 16),
        ([128], 500, 1),
        ([100], 500, 2),
        ([10_000, 9_000], 500, 1),
        ([1, 3], 500, 160),
        ([1, 3], 1, 40),
        ([4], 1, 16),
        ([0, 0], 500, 4),
    ],
)
def test_partitions_for_batches_of_64(sizes, at_most, count):
    assert partitions_for_full_batches(sizes, 64, 1, at_most, 512) == count


@pytest.mark.parametrize(
    ("costs", "workers", "shares"),
    [
        ([1, 3], 4, [[0], [1, 2, 3]]),
        ([1, 9], 2, [[0], [0, 1]]),
        ([1, 1], 1, [[0], [0]]),
        ([5, 0], 3, [[0, 1, 2], [2]]),
    ],
)
def test_workers_are_shared_out_by_cost(costs, workers, shares):
    assert list(map(list, share_out(costs, workers, may_share=True))) == shares


@examples
@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=4), st.integers(1, 20))
def test_a_division_is_near_the_ideal_rate_with_few_loads(costs, workers):
    shares = share_out(costs, workers, may_share=True)
    assert all(shares) and rate_of(shares, costs, workers) >= 0.9
    assert sum(map(len, shares)) < workers + len(costs)
    apart = share_out(costs, workers, may_share=False)
    assert sorted(at for own in apart for at in own) == list(range(workers))


@examples
@given(st.integers(1, 40), st.lists(st.tuples(st.integers(0, 2), st.integers(0, 80)), max_size=40))
def test_permits_never_pass_the_limit_and_reach_it(limit, requests):
    permits, held, calls = Permits(limit), [0] * 3, [0] * 3

    def ask(at):
        in_flight = min(held[at], calls[at])
        held[at], _ = permits.grant(str(at), held[at] if calls[at] else 0, calls[at], 1)
        assert sum(held) - held[at] + max(held[at], in_flight) <= limit

    for at, calls[at] in requests:
        ask(at)
    for at in list(range(3)) * 6:
        ask(at)
    assert sum(map(min, held, calls)) == min(limit, sum(calls))
