import numpy as np
import pytest
import torch

from rollout_metrics import check_advantages, check_bias, check_collapse, check_explosion, check_rounding


def test_collapse_is_the_share_of_groups_with_equal_rewards():
    report = check_collapse([[0, 0]] * 9 + [[0, 1], [5], [np.nan, 1]])
    assert (report.is_healthy, report.figures) == (False, {"zero_variance_share": 0.9})
    assert report.summary.startswith("9 of 10 groups have equal rewards, all 0")
    assert check_collapse([[0, 0]] * 8 + [[0, 1]] * 2).is_healthy and check_collapse([]).is_healthy


@pytest.mark.parametrize("check", [check_explosion, check_advantages])
def test_huge_and_non_finite_values_are_reported(check):
    assert check([1, -50]).is_healthy and check([]).is_healthy
    assert (check([1, -5000]).is_healthy, check([1, -5000]).figures["largest"]) == (False, 5000)
    report = check(np.array([[1, np.nan], [np.inf, 2]]))
    assert (report.is_healthy, report.figures) == (False, {"largest": 2, "non_finite": 2})


def test_bias_is_length_within_groups_or_a_large_offset():
    rng = np.random.default_rng(0)
    lengths, noise = rng.integers(10, 500, (16, 8)), rng.normal(size=(16, 8))
    assert check_bias(noise, lengths).is_healthy
    assert "favour longer" in check_bias(lengths / 50 + noise, lengths).summary
    assert "favour shorter" in check_bias(noise - lengths / 50, lengths).summary
    assert "standard deviations from 0" in check_bias(noise + 1e4, lengths).summary
    hard_tasks_are_long = 1000 * np.arange(16)[:, None]
    assert check_bias(noise - hard_tasks_are_long, lengths + hard_tasks_are_long).is_healthy
    assert check_bias([[1, 1]], [[3, 4]]).figures == {"length_correlation": None, "offset_stds": None}


def test_rounding_errors_are_those_of_torchs_casts():
    values = np.random.default_rng(0).normal(0, 8, 10_000).astype(np.float32)
    for sample in (values, np.float32([1.00390625]), np.float32([1.01171875])):  # the last two are ties
        exact = torch.from_numpy(sample)
        figures = check_rounding(sample).figures
        assert figures == {
            name: (exact.to(getattr(torch, name)).float() - exact).abs().max().item() for name in figures
        }
    assert not check_rounding(values, "bfloat16").is_healthy and check_rounding(values, "float32").is_healthy
    assert check_rounding([1e6], "float16", name="advantage").summary.startswith(
        "advantages overflow float16"
    )
