"""The loss as E + A / params^alpha + B / tokens^beta, by a Huber loss on its logarithm."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.special import stdtrit

from megasweep.analysis.formats import count
from megasweep.analysis.runs.timing import Floats
from megasweep.analysis.study.extent import Extent, Undetermined
from megasweep.analysis.study.rungs import Rung

_HUBER = 1e-3  # as Hoffmann et al. (2022) chose it
_EXPONENTS = (0.01, 3.0)
_ALIKE = 0.5  # how far log(alpha / beta) is expected to lie from 0
_OFF_THE_LAW = 0.05  # a rung that is this far above the law of the others is left out
_WELL_FITTED = 0.005
_MOST_LEFT_OUT, _MOST_REFITS = 0.2, 50
_LEAST_NOISE = 5e-4
_WORST_FIT = 0.05
_LEAST_GAIN = 0.002  # over the rungs' range, or the law has nothing to go on
_RESAMPLES = 60
_CONFIDENCE, _QUANTILE = 0.9, 1.645
# What the law may be off by for each doubling of size and of budget, though no check shows it.
_DRIFT = np.array([0.004, 0.002])


Losses = Mapping[Rung, float]  # the lowest that each could reach


class Term(NamedTuple):
    coefficient: float
    exponent: float


class Check(NamedTuple):
    """The law fitted without the largest size, against that size's losses."""

    error: float  # the root mean square, as a share
    doublings: float  # how far that fit had to extrapolate


@dataclass(frozen=True)
class _Fit:
    """`terms` are E, and for each axis its term's value at the centre and its exponent."""

    terms: Floats
    noise: float

    def at(self, x: Floats) -> Floats:
        return np.asarray(np.log(self.terms[0] + _parts(self.terms, x).sum(axis=-1)))


def _parts(terms: Floats, x: Floats) -> Floats:
    return np.asarray(terms[1::2] * np.exp(-terms[2::2] * x))


def _solve(x: Floats, logs: Floats, start: Floats, noise: float) -> tuple[float, Floats]:
    # A few noisy sizes leave alpha loose, so it leans to beta, by as much as the noise allows.
    pull = np.zeros(len(start))
    if x.shape[1] == 2:
        pull[[2, 4]] = np.array([1, -1]) * math.sqrt(noise * min(noise, _HUBER)) / _ALIKE

    def residuals(terms: Floats) -> Floats:
        return np.append(_Fit(terms, 0).at(x) - logs, pull @ np.log(terms))

    def jacobian(terms: Floats) -> Floats:
        parts, rows = _parts(terms, x), np.ones((len(x), len(terms)))
        rows[:, 1::2], rows[:, 2::2] = parts / terms[1::2], -x * parts
        return np.vstack([rows / (terms[0] + parts.sum(axis=1))[:, None], pull / terms])

    low = np.array([1e-9, *[1e-9, _EXPONENTS[0]] * x.shape[1]])
    high = np.array([np.inf, *[np.inf, _EXPONENTS[1]] * x.shape[1]])
    start = np.clip(start, low, high)
    found = least_squares(
        residuals, start, jacobian, (low, high), loss="huber", f_scale=_HUBER, max_nfev=300
    )
    return found.cost, found.x


def _fit(x: Floats, logs: Floats) -> _Fit:
    """Start from several exponents, for each of which the other terms are a linear problem."""
    starts = []
    for exponent in (0.1, 0.3, 0.8):
        design = np.column_stack([np.ones(len(x)), np.exp(-exponent * x)])
        linear = np.maximum(np.linalg.lstsq(design, np.exp(logs))[0], 0.01 * math.exp(logs.min()))
        starts.append(np.array([linear[0], *(v for size in linear[1:] for v in (size, exponent))]))
    terms = min((_solve(x, logs, start, 1e-5) for start in starts), key=lambda f: f[0])[1]
    # A fit this close to least absolute values goes through one point for each of its terms.
    misses = np.sort(abs(_Fit(terms, 0).at(x) - logs))
    free = misses[min(len(terms), len(x) - 1) :]
    noise = 1.4826 * float(np.median(free))
    return _Fit(_solve(x, logs, terms, noise)[1], noise)


@dataclass(frozen=True)
class LossLaw:
    rungs: list[Rung]
    left_out: list[Rung]
    extent: Extent
    losses: Losses
    _fitted: _Fit

    @property
    def floor(self) -> float:
        """E, the loss that no size or budget removes."""
        return float(self._fitted.terms[0])

    def term(self, axis: int) -> Term | None:
        """Return A and alpha for axis 0, or B and beta for axis 1. A line has only one term."""
        if axis not in self.extent.axes:
            return None
        size, exponent = self._fitted.terms[1:].reshape(-1, 2)[self.extent.axes.index(axis)]
        return Term(float(size * math.exp(exponent * self.extent.centre[axis])), float(exponent))

    @property
    def scatter(self) -> float:
        """How far the rungs typically lie from the law, as a share."""
        return self._fitted.noise

    def at(self, place: Floats) -> float:
        return math.exp(self._fitted.at(self._centred(place)))

    def misses(self, rungs: Sequence[Rung]) -> Floats:
        """Return the logarithm of each rung's loss over the law's."""
        return _logs(rungs, self.losses) - self._fitted.at(self._centred(Extent.of(rungs).logs))

    def interval(self, place: Floats) -> tuple[float, float]:
        """Combine the noise of the fit and of one run with the error of the law itself."""
        x, noise = self._centred(place), max(self.scatter, _LEAST_NOISE)
        spread = float(np.std([fit.at(x) for fit in self._resampled]))
        freedom = max(len(self.rungs) - len(self._fitted.terms), 2)
        chance = float(stdtrit(freedom, (1 + _CONFIDENCE) / 2)) * math.hypot(spread, noise)
        beyond = self.extent.beyond(place)
        reach = float(beyond[self.extent.leading]) / max(self.check.doublings, 1)
        unexplained = math.sqrt(max(self.check.error**2 - noise**2, 0))
        misfit = max(_QUANTILE * unexplained * reach, float(_DRIFT @ beyond))
        width = math.hypot(chance, misfit)
        return self.at(place) * math.exp(-width), self.at(place) * math.exp(width)

    @cached_property
    def check(self) -> Check:
        x, top = self._centred(self.extent.logs), self.extent.is_largest
        logs = _logs(self.rungs, self.losses)
        rest = _solve(x[~top], logs[~top], self._fitted.terms, max(self.scatter, _LEAST_NOISE))
        misses = _Fit(rest[1], 0).at(x[top]) - logs[top]
        along = self.extent.logs[:, self.extent.leading]
        doublings = (along.max() - along[~top].max()) / math.log(2)
        return Check(float(np.sqrt(np.mean(misses**2))), float(doublings))

    @cached_property
    def _resampled(self) -> list[_Fit]:
        x, noise = self._centred(self.extent.logs), max(self.scatter, _LEAST_NOISE)
        draws = np.random.default_rng(0).normal(self._fitted.at(x), noise, (_RESAMPLES, len(x)))
        return [_Fit(_solve(x, logs, self._fitted.terms, noise)[1], noise) for logs in draws]

    def _centred(self, logs: Floats) -> Floats:
        return (logs - self.extent.centre)[..., self.extent.axes]


def _logs(rungs: Sequence[Rung], losses: Losses) -> Floats:
    return np.log([losses[rung] for rung in rungs])


def loss_law(rungs: Sequence[Rung], losses: Losses) -> LossLaw:
    """Fit the rungs that have a loss, without those that are undertrained or went wrong."""
    law = _law(list(rungs), [], losses)
    while len(law.left_out) < min(max(1, _MOST_LEFT_OUT * len(rungs)), _MOST_REFITS):
        if not (better := _without_an_outlier(law)):
            break
        law = better
    _require_a_trend(law)
    return law


def _without_an_outlier(law: LossLaw) -> LossLaw | None:
    """The law bends towards the highest loss, so that is suspect even if it lies close."""
    misses = law.misses(law.rungs)
    if abs(misses).max() < _WELL_FITTED:
        return None
    found = []
    for place in {int(np.argmax(misses)), int(np.argmax(_logs(law.rungs, law.losses)))}:
        suspect = law.rungs[place]
        with contextlib.suppress(Undetermined):
            others = [rung for rung in law.rungs if rung is not suspect]
            without = _law(others, [*law.left_out, suspect], law.losses)
            if without.misses([suspect])[0] > max(_OFF_THE_LAW, 5 * without.scatter):
                found.append(without)
    return min(found, key=lambda one: abs(one.misses(one.rungs)).sum(), default=None)


def _law(rungs: list[Rung], left_out: list[Rung], losses: Losses) -> LossLaw:
    extent = Extent.of(rungs)
    if not determines_a_law(extent):
        raise _too_few(extent)
    fitted = _fit((extent.logs - extent.centre)[:, extent.axes], _logs(rungs, losses))
    return LossLaw(rungs, left_out, extent, losses, fitted)


def determines_a_law(extent: Extent) -> bool:
    """Each term has two unknowns beside E, and one rung more shows whether the law fits at all."""
    rungs = len(extent.logs)
    if rungs >= 4 and extent.is_line:
        return extent.levels(extent.leading) >= 4
    return rungs >= 6 and min(extent.levels(0), extent.levels(1)) >= 3


def _too_few(extent: Extent) -> Undetermined:
    return Undetermined(
        f"{count(extent.levels(0), 'size')} and {count(extent.levels(1), 'token budget')}, in "
        f"{count(len(extent.logs), 'pair')}, cannot determine a law for the loss. Train three "
        "sizes, each at two numbers of tokens for each parameter, or four sizes at one."
    )


def _require_a_trend(law: LossLaw) -> None:
    if law.scatter > _WORST_FIT:
        raise Undetermined(
            f"The best losses lie about {law.scatter:.0%} from any such law. Check that all runs "
            "have the same data and tokenizer, and that each size has a setting that trains well."
        )
    for axis in law.extent.axes:
        ends = np.tile(law.extent.centre, (2, 1))
        ends[:, axis] = law.extent.logs[:, axis].min(), law.extent.logs[:, axis].max()
        if math.log(law.at(ends[0]) / law.at(ends[1])) < max(_LEAST_GAIN, 2 * law.scatter):
            what = ("parameters", "tokens")[axis]
            raise Undetermined(
                f"The loss does not fall with the {what} by more than its noise, so no law "
                f"follows. Spread the {what} more widely."
            )
