"""Scores with their 95% intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist, fmean, pstdev, stdev
from typing import TypedDict

import numpy as np

FEWEST_ROWS = 10  # fewer rows are too few to tell a usual answer, or a difference from noise

_RESAMPLES = 1000
_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    """A score over `n` rows, with its 95% interval."""

    value: float
    low: float
    high: float
    n: int


def proportion(outcomes: Iterable[bool | None]) -> Estimate | None:
    """Return the share of true outcomes with Wilson's interval, which stays sound at 0 and 1. None is skipped."""
    known = [outcome for outcome in outcomes if outcome is not None]
    return _wilson(sum(known) / len(known), len(known)) if known else None


def _wilson(share: float, n: int) -> Estimate:
    spread = _Z**2 / n
    centre = (share + spread / 2) / (1 + spread)
    margin = _Z * math.sqrt(share * (1 - share) / n + spread / (4 * n)) / (1 + spread)
    return Estimate(
        value=share, low=min(max(0.0, centre - margin), share), high=max(min(1.0, centre + margin), share), n=n
    )


def mean(values: Iterable[float | None], low: float = -math.inf, high: float = math.inf) -> Estimate | None:
    """Return the mean with its normal interval, clipped to `low` and `high`. None is skipped."""
    known = [float(value) for value in values if value is not None]
    n = len(known)
    if not n:
        return None
    value = fmean(known)
    margin = _Z * stdev(known) / math.sqrt(n) if n > 1 else 0.0
    return Estimate(value=value, low=max(low, value - margin), high=min(high, value + margin), n=n)


def difference(pairs: Iterable[tuple[float | None, float | None]]) -> Estimate | None:
    """Return the mean of each pair's second minus its first. For proportions, the interval is Bonett and Price's."""
    known = [float(second) - float(first) for first, second in pairs if first is not None and second is not None]
    return padded_mean(known, [1, -1]) if known else None


def padded_mean(values: Sequence[float], padding: Sequence[float]) -> Estimate:
    """Return the mean, with an interval that also counts `padding`, so that a few equal values give a wide one."""
    value, padded = fmean(values), [*values, *padding]
    centre, margin = fmean(padded), _Z * pstdev(padded) / math.sqrt(len(padded))
    low, high = max(centre - margin, min(padded)), min(centre + margin, max(padded))
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=len(values))


def bootstrap(statistic: Callable[[np.ndarray], float], n: int, is_difference: bool = False) -> Estimate:
    """Return a score from 0 to 1, or a difference of two, with its interval. `statistic` takes the indices of rows."""
    value, rng = statistic(np.arange(n)), np.random.default_rng(0)
    low, high = np.percentile([statistic(rng.integers(n, size=n)) for _ in range(_RESAMPLES)], [2.5, 97.5]).tolist()
    if low == high:  # rows that are all alike give a bootstrap nothing to vary
        return padded_mean([value] * n, [1, -1]) if is_difference else _wilson(value, n)
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n)


def format_estimate(score: Estimate, form: str = "{:.0%}") -> str:
    low, high = (form.format(end).removesuffix("%") for end in (score["low"], score["high"]))
    return f"{form.format(score['value'])} [{low}, {high}]"
