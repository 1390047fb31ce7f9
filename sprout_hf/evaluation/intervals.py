"""Estimates with 95% intervals."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import NormalDist, fmean, pstdev, stdev
from typing import TypedDict

import numpy as np

_RESAMPLES = 1000
_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    n: int


def proportion(outcomes: Iterable[bool | None]) -> Estimate | None:
    """Wilson's interval, which stays sound at 0 and 1. Outcomes that are None do not count."""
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
    """The normal interval of a mean, kept between `low` and `high`."""
    known = [float(value) for value in values if value is not None]
    if not (n := len(known)):
        return None
    value = fmean(known)
    margin = _Z * stdev(known) / math.sqrt(n) if n > 1 else 0.0
    return Estimate(value=value, low=max(low, value - margin), high=min(high, value + margin), n=n)


def bounded_mean(values: Sequence[float]) -> Estimate:
    """Of values from 0 to 1. As in Agresti and Coull's interval, two of each end are added."""
    return _padded(values, [0, 0, 1, 1])


def difference(pairs: Iterable[tuple[float | None, float | None]]) -> Estimate | None:
    """The mean of the second less the first, over the same rows. For shares, Bonett and Price's interval."""
    known = [float(second) - float(first) for first, second in pairs if first is not None and second is not None]
    return _padded(known, [1, -1]) if known else None


def _padded(values: Sequence[float], padding: Sequence[float]) -> Estimate:
    """The padding keeps a few rows that all agree from proving anything."""
    value, padded = fmean(values), [*values, *padding]
    centre, margin = fmean(padded), _Z * pstdev(padded) / math.sqrt(len(padded))
    low, high = max(centre - margin, min(padded)), min(centre + margin, max(padded))
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=len(values))


def bootstrap(statistic: Callable[[np.ndarray], float], n: int) -> Estimate:
    """Of a score from 0 to 1. `statistic` takes the indices of rows."""
    value, rng = statistic(np.arange(n)), np.random.default_rng(0)
    low, high = np.percentile([statistic(rng.integers(n, size=n)) for _ in range(_RESAMPLES)], [2.5, 97.5]).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n) if low < high else _wilson(value, n)
