"""Estimates with 95% intervals."""

import math
from collections.abc import Iterable
from statistics import NormalDist, fmean, stdev
from typing import TypedDict

_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    value: float
    low: float
    high: float
    n: int


def proportion(outcomes: Iterable[bool | None]) -> Estimate | None:
    """Wilson's interval, which stays sound at 0 and 1. Outcomes that are None do not count."""
    known = [outcome for outcome in outcomes if outcome is not None]
    if not (n := len(known)):
        return None
    share, spread = sum(known) / n, _Z**2 / n
    centre = (share + spread / 2) / (1 + spread)
    margin = _Z * math.sqrt(share * (1 - share) / n + spread / (4 * n)) / (1 + spread)
    return Estimate(value=share, low=max(0.0, centre - margin), high=min(1.0, centre + margin), n=n)


def mean(values: Iterable[float | None], low: float = -math.inf, high: float = math.inf) -> Estimate | None:
    """The normal interval of a mean, kept between `low` and `high`."""
    known = [float(value) for value in values if value is not None]
    if not (n := len(known)):
        return None
    value = fmean(known)
    margin = _Z * stdev(known) / math.sqrt(n) if n > 1 else 0.0
    return Estimate(value=value, low=max(low, value - margin), high=min(high, value + margin), n=n)
