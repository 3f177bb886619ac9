"""How far several raters agree."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Level = Literal["nominal", "ordinal", "interval", "ratio"]

# The ratio level compares all pairs of distinct values. Beyond this many, their quantiles stand in.
_MAX_DISTINCT = 1024


def krippendorff_alpha(ratings: ArrayLike, level: Level = "interval") -> float | None:
    """Krippendorff's alpha: 1 is full agreement, and 0 is what chance would give.

    `ratings` has a row for each rater and a column for each unit; NaN or None is a missing rating.
    With no unit rated twice, or no variation at all, alpha is not defined, and the result is None.
    """
    table = np.array(ratings, np.float64, ndmin=2)
    table[~np.isfinite(table)] = np.nan
    table = table[:, (~np.isnan(table)).sum(axis=0) > 1]
    is_rated = ~np.isnan(table)
    values, places, counts = np.unique(table[is_rated], return_inverse=True, return_counts=True)
    if len(values) < 2:
        return None
    if level == "ordinal":  # its distance is the interval distance between mid-ranks
        values = np.cumsum(counts) - counts / 2
        table[is_rated] = values[places]
    within_units = np.nansum([np.nansum(_distance(row, table, level), axis=0) for row in table], axis=0)
    observed = (within_units / (is_rated.sum(axis=0) - 1)).sum()
    expected = _all_pairs(values, counts.astype(np.float64), level) / (counts.sum() - 1)
    return float(1 - observed / expected) if expected else None


def _distance(a: NDArray[Any], b: NDArray[Any], level: Level) -> NDArray[Any]:
    gap: NDArray[Any] = a - b
    if level == "nominal":
        gap = np.sign(gap)
    elif level == "ratio":
        size = np.abs(a) + np.abs(b)
        gap = gap / np.where(size == 0, 1, size)
    squared: NDArray[Any] = gap**2
    return squared


def _all_pairs(values: NDArray[Any], counts: NDArray[Any], level: Level) -> float:
    """The sum of the distances over all ordered pairs of ratings."""
    total = counts.sum()
    if level == "nominal":
        return float(total**2 - counts @ counts)
    if level != "ratio":
        return float(2 * total * (counts @ (values - counts @ values / total) ** 2))
    if len(values) > _MAX_DISTINCT:
        ranks = (np.arange(_MAX_DISTINCT) + 0.5) * total / _MAX_DISTINCT
        values = values[np.searchsorted(np.cumsum(counts), ranks)]
        counts = np.full(_MAX_DISTINCT, total / _MAX_DISTINCT)
    return float(counts @ _distance(values[:, None], values, level) @ counts)
