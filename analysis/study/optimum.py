"""The lowest loss of one size and budget, between the points of its grid.

Near its minimum, the loss is a quadratic in the logarithms of the learning rate and the batch size.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.optimize import least_squares

from megasweep.analysis.runs.timing import Floats

Edge = Literal["lowest", "highest"]

_LEAST_NOISE = 3e-4  # of a loss, as a share
_MISFIT = 0.1  # the share of a point's excess loss that a quadratic is expected to miss
_FAR = 0.06  # a point that is this much above the best tells next to nothing about the minimum
_OUTLIER = 3  # in expected errors
_SAME_VALUE = 0.02  # in the logarithm


@dataclass(frozen=True)
class Best:
    """Where one setting is best."""

    value: float
    error: float  # the standard error of its logarithm
    edge: Edge | None = None  # the end of the grid on which it lies, so that it may lie beyond


@dataclass(frozen=True)
class Optimum:
    settings: list[Best | None]  # for each column, or None if that was not swept
    loss: float
    curvature: Floats | None  # of the loss's logarithm, in those of the settings with three values


def optimum_of(settings: Floats, losses: Floats) -> Optimum:
    """Fit a row of `settings` for each loss. A diverged run's is infinite: it bounds the grid."""
    lowest = int(np.argmin(losses))
    offsets, excess = np.log(settings / settings[lowest]), np.log(losses / losses[lowest])
    is_finite = np.isfinite(excess)
    curved = [axis for axis, own in enumerate(offsets[is_finite].T) if levels_of(own) >= 3]
    sloped = [axis for axis, own in enumerate(offsets[is_finite].T) if levels_of(own) == 2]
    fitted = _vertex(offsets[is_finite], excess[is_finite], curved, sloped)
    vertex, errors, floor, curvature = fitted or ({}, {}, 0.0, None)
    found = [
        _best(own, settings[lowest, axis], vertex.get(axis), errors.get(axis))
        for axis, own in enumerate(offsets.T)
    ]
    return Optimum(found, float(losses[lowest] * math.exp(floor)), curvature)


def levels_of(logs: Floats) -> int:
    """Count the distinct values of a setting."""
    return 1 + int((np.diff(np.sort(logs)) > _SAME_VALUE).sum())


def _best(offsets: Floats, origin: float, vertex: float | None, error: float | None) -> Best | None:
    if (levels := levels_of(offsets)) == 1:
        return None
    step = float(np.ptp(offsets)) / (levels - 1)
    place = vertex or 0
    edge: Edge | None = None
    # A quadratic that turns just inside the last value has only noise to show for it.
    if place <= offsets.min() + step / 4:
        edge = "lowest"
    elif place >= offsets.max() - step / 4:
        edge = "highest"
    # The grid's coarseness limits what even an exact fit can say.
    spread = step / 2 if error is None else math.hypot(error, step / 8)
    return Best(float(origin * math.exp(place)), spread, edge)


def _vertex(
    offsets: Floats, excess: Floats, curved: list[int], sloped: list[int]
) -> tuple[dict[int, float], dict[int, float], float, Floats] | None:
    """Return the minimum's place and errors by axis, its excess loss, and the curvature."""
    if not curved:
        return None
    x, count = offsets[:, curved], len(curved)
    columns = [np.ones(len(x)), *x.T, *(x**2).T / 2, *offsets[:, sloped].T]
    if has_cross_term := count == 2 and len(x) > len(columns) + 1:
        columns.append(x[:, 0] * x[:, 1])
    design = np.column_stack(columns)
    if np.linalg.matrix_rank(design) < len(columns):
        return None
    terms, covariance = _weighted_fit(design, excess)
    slopes, curvature = terms[1 : 1 + count], np.diag(terms[1 + count : 1 + 2 * count])
    if has_cross_term:
        curvature += terms[-1] * np.eye(2)[::-1]
    if np.linalg.eigvalsh(curvature).min() <= 0:
        return None
    inverse = np.linalg.inv(curvature)
    place = np.clip(-inverse @ slopes, *_reach(x))
    of_slopes = covariance[1 : 1 + count, 1 : 1 + count]
    errors = np.sqrt(np.diag(inverse @ of_slopes @ inverse))
    floor = terms[0] + slopes @ place + place @ curvature @ place / 2
    deepest = -_most_gained(excess, count)
    by_axis = (dict(zip(curved, map(float, own), strict=True)) for own in (place, errors))
    return next(by_axis), next(by_axis), float(np.clip(floor, deepest, -deepest)), curvature


def _most_gained(excess: Floats, axes: int) -> float:
    """Return how far the minimum can lie below the best point, going by the points around it.

    A steep wall on one side would otherwise dig it far below anything measured. Where it lies
    midway between points they are level, and only the next one out shows the slope.
    """
    ordered = np.sort(excess)
    around, next_out = (float(ordered[min(n, len(ordered) - 1)]) for n in (2 * axes - 1, 2 * axes))
    return max(around / 2, next_out * axes / 4 if next_out < _FAR else 0)


def _weighted_fit(design: Floats, excess: Floats) -> tuple[Floats, Floats]:
    """Trust a point the less, the further it is above the best, and outliers least of all."""
    # On a coarse grid or a tiny model even the nearest points are far above the best.
    far = max(_FAR, 2 * float(np.sort(excess)[design.shape[1] - 1]))
    noise, terms = 3 * _LEAST_NOISE, np.zeros(design.shape[1])
    for _ in range(2):
        expected = np.hypot(noise, _MISFIT * excess) * (1 + (excess / far) ** 2)
        weighted, target = design / expected[:, None], excess / expected
        fit = least_squares(
            lambda p, a=weighted, b=target: a @ p - b,
            np.linalg.lstsq(weighted, target)[0],
            jac=lambda p, a=weighted: a.copy(),
            loss="cauchy",
            f_scale=_OUTLIER,
            x_scale="jac",
        )
        terms, nearest = fit.x, np.argsort(excess)[: 2 * design.shape[1]]
        if len(nearest) == 2 * design.shape[1]:
            missed = np.median(abs(design @ terms - excess)[nearest])
            noise = max(_LEAST_NOISE, 2 * float(missed))
    return terms, np.linalg.pinv(weighted.T @ weighted).astype(float)


def _reach(x: Floats) -> tuple[Floats, Floats]:
    """The minimum lies within the grid, and within two of its steps of the best point."""
    steps = np.array([np.ptp(own) / (levels_of(own) - 1) for own in x.T])
    reach = np.maximum(2 * steps, 1)
    return np.maximum(x.min(axis=0), -reach), np.minimum(x.max(axis=0), reach)
