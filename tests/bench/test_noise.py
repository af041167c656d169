"""Intervals, on samples whose true ratio is known."""

import math

import numpy as np
import pytest

from handgrad.bench.timing.noise import Ratio, geometric_mean, least, median_interval, ratio
from handgrad.report.noise_summary import ratio_cell


@pytest.mark.parametrize(("count", "ranks"), [(5, (1, 5)), (10, (2, 9)), (20, (5, 16)), (100, (39, 62))])
def test_the_ranks_are_those_of_the_binomial_distribution(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


@pytest.mark.parametrize("draw", ["lognormal", "exponential", "standard_cauchy"])
@pytest.mark.parametrize("count", [5, 10, 60])
def test_the_interval_holds_the_true_ratio(draw, count):
    samples = 1 + abs(getattr(np.random.default_rng(0), draw)(size=(400, 2, count)))
    found = [ratio((3 * top).tolist(), bottom.tolist()) for top, bottom in samples]
    assert np.mean([each.low <= 3 <= each.high for each in found]) >= 0.95


@pytest.mark.parametrize(
    ("found", "english", "russian"),
    [
        (ratio([5, 5.9, *[6] * 6, 6.2, 60], [2] * 10), "3.00× (2.95–3.10)", "3,00× (2,95–3,10)"),
        (ratio([1.9, 2, 2.1, 2.1, 2.2], 2), "≈ 1 (0.950–1.10)", "≈ 1 (0,950–1,10)"),
        (ratio([13.7, 1.89, 10.2, 2.11, 11.0, 2.08, 2.03, 2.30, 8.21, 2.58], [0.2] * 10), "noisy", "шум"),
        (ratio([6] * 10, [2] * 10, is_disturbed=True), "noisy", "шум"),
        (ratio([1508], [400] * 10), "noisy", "шум"),
        (ratio([1] * 10, [0] * 10), "noisy", "шум"),
    ],
)
def test_a_ratio_is_given_only_past_the_noise(found, english, russian):
    assert (ratio_cell(found), ratio_cell(found, "ru")) == (english, russian)
    assert found.is_swallowed == found.inverse.is_swallowed == ("×" not in english)


def test_means_and_minima_keep_the_noise_of_their_parts():
    parts = [Ratio(2, 1, 2), Ratio(8, 4, 32)]
    assert list(vars(geometric_mean(parts)).values()) == pytest.approx([4, 2, 8, False])
    assert least([*parts, Ratio(3, 0.5, 4)]) == Ratio(2, 0.5, 2)
    for spoilt in (Ratio(9, 9, 9, is_disturbed=True), Ratio(9, 0, math.inf)):
        assert geometric_mean([Ratio(2, 2, 2), spoilt]).is_swallowed and least([Ratio(2, 2, 2), spoilt]).is_swallowed
