import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout_metrics import krippendorff_alpha

# Krippendorff 2011, "Computing Krippendorff's Alpha-Reliability".
PUBLISHED = ["123321412...", "1233224125.3", ".3332342251.", "12332441251."]
RATINGS = [[None if mark == "." else int(mark) for mark in row] for row in PUBLISHED]


@pytest.mark.parametrize(
    ("level", "alpha"),
    [("nominal", 0.743421), ("ordinal", 0.815388), ("interval", 0.849107), ("ratio", 0.797403)],
)
def test_alpha_matches_the_published_values(level, alpha):
    assert krippendorff_alpha(RATINGS, level) == pytest.approx(alpha, abs=1e-6)


@pytest.mark.parametrize("ratings", [[[], []], [[1, 1], [1, 1]], [[1, None], [None, 2]], [[1, 2]]])
def test_alpha_is_not_defined_without_pairs_or_variation(ratings):
    assert krippendorff_alpha(ratings) is None


@given(st.lists(st.lists(st.none() | st.integers(0, 4), min_size=3, max_size=3), min_size=2, max_size=8))
def test_alpha_follows_its_definition_and_ignores_an_offset(units):
    def spread(values):
        return sum((a - b) ** 2 for a, b in itertools.permutations(values, 2)) / (len(values) - 1)

    rated = [own for unit in units if len(own := [value for value in unit if value is not None]) > 1]
    pooled = [value for unit in rated for value in unit]
    expected = 1 - sum(map(spread, rated)) / spread(pooled) if len(set(pooled)) > 1 else None
    assert krippendorff_alpha(np.array(units, float).T + 1e9) == pytest.approx(expected, abs=1e-6)


def test_the_ratio_level_stays_close_with_many_distinct_values():
    truth = np.random.default_rng(0).uniform(1, 2, 3000)
    noisy = truth + np.random.default_rng(1).normal(0, 0.1, (2, 3000))
    assert krippendorff_alpha(noisy, "ratio") == pytest.approx(
        krippendorff_alpha(noisy.round(2), "ratio"), abs=1e-3
    )
