"""How much a point is expected to improve on the lowest loss, by a small Gaussian process.

Optuna's TPE knows only which results were good, and not by how much, so after a dozen runs it has
often not followed the slope. Its own Gaussian process would need torch on the login node.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist
from scipy.stats import norm

from megasweep.analysis.runs.timing import Floats

_LENGTHS = (0.15, 0.3, 0.6, 1.2)  # as shares of an interval
_MOST_WITH_OWN_LENGTH = 3  # columns
_NOISE = 3e-3  # as a share of the variance
_KNEE = 0.1  # above this excess, a loss counts by its logarithm, so that a wall hides no valley
_WORSE = 0.5  # than the worst that finished, is a run without a loss, on that scale


class _Fit(NamedTuple):
    evidence: float
    lengths: Floats


def expected_gains(tried: Floats, losses: Floats, under_way: Floats, points: Floats) -> Floats:
    """Each row is a point's place within [0, 1]. A run that did not finish has an infinite loss."""
    y = np.log(_KNEE + np.log(losses / losses.min()))
    y = np.minimum(y, y[np.isfinite(y)].max() + _WORSE)
    y = (y - y.mean()) / (y.std() or 1)
    columns = tried.shape[1]
    choices = itertools.product(_LENGTHS, repeat=columns if columns <= _MOST_WITH_OWN_LENGTH else 1)
    fits = [_fit(tried, y, np.array(lengths)) for lengths in choices]
    best = max(fit.evidence for fit in fits)
    return np.asarray(
        sum(
            np.exp(fit.evidence - best) * _gains(tried, y, under_way, points, fit.lengths)
            for fit in fits
        )
    )


def _kernel(a: Floats, b: Floats, lengths: Floats) -> Floats:
    """Matern 5/2, and a constant for the unknown mean."""
    r = 5**0.5 * cdist(a / lengths, b / lengths)
    return np.asarray((1 + r + r * r / 3) * np.exp(-r) + 1)


def _factor(x: Floats, lengths: Floats) -> tuple[Floats, bool]:
    factor, is_lower = cho_factor(_kernel(x, x, lengths) + _NOISE * np.eye(len(x)))
    return factor, is_lower


def _fit(x: Floats, y: Floats, lengths: Floats) -> _Fit:
    factor = _factor(x, lengths)
    return _Fit(-y @ cho_solve(factor, y) / 2 - np.log(np.diag(factor[0])).sum(), lengths)


def _gains(x: Floats, y: Floats, under_way: Floats, points: Floats, lengths: Floats) -> Floats:
    """A run that is under way is taken to end as expected, which leaves nothing to learn there."""
    weights = cho_solve(_factor(x, lengths), y)
    known = np.vstack([x, under_way])
    across = _kernel(known, points, lengths)
    variance = 2 - (across * cho_solve(_factor(known, lengths), across)).sum(axis=0)
    spread = np.sqrt(np.maximum(variance, 1e-12))
    lowest = (_kernel(known, x, lengths) @ weights).min()
    z = (lowest - _kernel(points, x, lengths) @ weights) / spread
    return np.asarray(spread * (z * norm.cdf(z) + norm.pdf(z)))
