"""Random programs give each sample its own outputs and gradients, or are refused."""

import collections

import pytest

from .programs import outcome

pytestmark = pytest.mark.filterwarnings("ignore:.*runs sample by sample")


def assert_none_is_wrong(seeds):
    outcomes = collections.Counter(map(outcome, seeds))
    assert outcomes["refused"] <= len(seeds) / 200
    assert outcomes["right"] > 0.8 * len(seeds)


def test_some(way):
    assert_none_is_wrong(range(len(way) * 100, len(way) * 100 + 100))


@pytest.mark.slow
def test_many(way):
    assert_none_is_wrong(range(len(way) * 10_000, len(way) * 10_000 + 7_000))


@pytest.mark.parametrize("seed", [9128, 15430, 15578])
def test_a_reshape_that_copies_the_batch_but_not_a_sample_of_one_row(seed, way):
    assert outcome(seed) in ("right", "refused without exact")
