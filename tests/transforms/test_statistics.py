"""Running moments against NumPy's of all values at once."""

from copy import deepcopy
from functools import reduce

import numpy as np
import pytest
import torch

import marlspec as ms
from marlspec.transforms.statistics import Moments
from tests.transforms.worlds import Scripted


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("cuts", [[0], [1], [9], [3, 3, 4], list(range(9))])
def test_pooled_moments_are_those_of_all_values(cuts):
    rows = noise(9, 4) * 3 + 5
    rows[:4, 1], rows[2:, 2], rows[:, 3] = torch.nan, torch.inf, torch.nan
    found = reduce(Moments.pooled, map(Moments.of, rows.tensor_split(cuts)))
    values = np.ma.masked_invalid(rows.numpy())
    assert found.count.tolist() == [9, 5, 2, 0]
    np.testing.assert_allclose(found.mean, values.mean(0).filled(0), rtol=1e-13)
    np.testing.assert_allclose(found.var, values.var(0).filled(1), rtol=1e-13)


@pytest.mark.parametrize("real", [None, torch.ones(64, 1, dtype=torch.bool)])
def test_a_great_mean_leaves_the_variance_alone(real):
    rows = 1.7e9 + noise(3, 64, 1)
    moments = Moments.of(rows[0, :0])
    for n, batch in enumerate(rows, 1):
        moments = moments.pooled(Moments.of(batch, real))
        assert moments.var.item() == pytest.approx((rows[:n] - 1.7e9).numpy().var(), rel=1e-6)


def test_the_tallies_of_copies_count_each_observation_once():
    def play(stats, seed):
        env = ms.TransformedEnv(Scripted((2, 3, 2), ("observed",)), ms.Normalize(stats=stats))
        env.set_seed(seed)
        env.rollout(5, break_when_any_done=False)
        return env.transform.stats

    pooled, in_a_row = play(None, 0), play(None, 0)
    copies = [deepcopy(pooled), deepcopy(pooled)]
    for seed in range(1, 5):
        play(in_a_row, seed)
        copy = copies[seed % 2]
        copy.start_tally()
        assert copy.tally() == {}
        pooled.add_tally(play(copy, seed).tally())
    torch.testing.assert_close(dict(pooled), dict(in_a_row), rtol=1e-12, atol=0)
    with pytest.raises(RuntimeError, match="start_tally"):
        pooled.tally()
