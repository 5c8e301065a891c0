"""A rung: the runs of one model size and token budget, and the best setting among them."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from megasweep.analysis.comparing.axes import varying
from megasweep.analysis.comparing.configurations import grouped, settings_key
from megasweep.analysis.comparing.seeds import Noise
from megasweep.analysis.runs.timing import Floats
from megasweep.analysis.study.optimum import Best, Optimum, levels_of, optimum_of
from megasweep.analysis.study.points import DIVERGED, FINISHED, Point

AXES = {"lr": "learning rate", "batch": "batch size"}
_BLOWN_UP = 1.5  # times the best loss of its rung
_NEAR = 1.05  # seeds of settings that are further behind vary more than those that matter
_SAME_SIZE = 0.005  # spreadsheets show three digits


@dataclass(frozen=True, eq=False)
class Setting:
    """One way to train, with a point for each seed."""

    points: list[Point]

    @property
    def first(self) -> Point:
        return self.points[0]

    @property
    def losses(self) -> list[float]:
        return [point.loss for point in self.points if point.loss is not None]

    @cached_property
    def outcome(self) -> str:
        """One seed that diverges is enough to rule a setting out."""
        outcomes = [point.outcome for point in self.points]
        return next((one for one in (DIVERGED, FINISHED) if one in outcomes), outcomes[0])

    @cached_property
    def loss(self) -> float:
        return statistics.fmean(self.losses) if self.outcome == FINISHED else math.inf


@dataclass(frozen=True, eq=False)
class Rung:
    params: float
    tokens: float
    settings: list[Setting]  # the best first

    @property
    def finished(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.outcome == FINISHED]

    @property
    def best(self) -> Setting | None:
        return next(iter(self.finished), None)

    def ties(self, noise: Noise | None) -> list[Setting]:
        """Return the settings that a t-test at 95% cannot tell from the best."""
        if not (noise and (best := self.best)):
            return []
        return [
            other
            for other in self.finished[1:]
            if noise.explains(other.loss / best.loss, len(other.losses), len(best.losses))
        ]

    @cached_property
    def other_keys(self) -> list[str]:
        """The other settings that were swept. One that follows the batch or the rate was not."""
        alike = grouped(self.settings, lambda s: (s.first.lr, s.first.batch)).values()
        keys = [key for own in alike for key in varying(s.first.others for s in own)]
        if not self.has_grid:  # as in a search, no two share a rate and a batch
            keys = varying(s.first.others for s in self.settings)
        return list(filter(None, dict.fromkeys(keys)))

    @property
    def has_grid(self) -> bool:
        places = {(s.first.lr, s.first.batch) for s in self.settings}
        return len(places) < len(self.settings)

    def others_of(self, setting: Setting) -> dict[str, Any]:
        return {key: setting.first.others.get(key) for key in self.other_keys}

    @cached_property
    def _judged(self) -> list[Setting]:
        return [s for s in self.settings if s.outcome in (FINISHED, DIVERGED, "pruned")]

    @cached_property
    def _axes(self) -> list[str]:
        return [axis for axis in AXES if all(getattr(s.first, axis) for s in self._judged)]

    @cached_property
    def swept_axes(self) -> list[str]:
        """The settings of which it has tried three values or more."""
        logs = {axis: np.log([getattr(s.first, axis) for s in self._judged]) for axis in self._axes}
        return [axis for axis, own in logs.items() if levels_of(own) >= 3]

    @cached_property
    def _fitted(self) -> Optimum | None:
        if not (self.best and self._axes):
            return None
        # Where more was swept, each rate and batch counts with the best of the rest.
        places = grouped(self._judged, lambda s: tuple(getattr(s.first, a) for a in self._axes))
        losses = np.array([own[0].loss for own in places.values()])
        return optimum_of(np.array(list(places), dtype=float), losses)

    def optimum(self, axis: str) -> Best | None:
        found = self._fitted
        return found.settings[self._axes.index(axis)] if found and axis in self._axes else None

    @property
    def curvature(self) -> Floats | None:
        return self._fitted.curvature if self._fitted else None

    @property
    def lowest_loss(self) -> float | None:
        """The loss at the fitted optimum, which a coarse grid misses."""
        found = self._fitted or self.best
        return found.loss if found else None


def rungs_of(points: Sequence[Point]) -> list[Rung]:
    """Group the points, from the smallest size and budget up."""
    return list(map(_rung, by_size_and_budget(points)))


def by_size_and_budget(points: Sequence[Point]) -> list[list[Point]]:
    return [own for sized in _alike(points, "params") for own in _alike(sized, "tokens")]


def _alike(points: Sequence[Point], name: str) -> Iterator[list[Point]]:
    group: list[Point] = []
    for point in sorted(points, key=lambda point: getattr(point, name)):
        if group:
            slack = max(point.token_slack, group[0].token_slack)
            slack = slack if name == "tokens" else min(slack, _SAME_SIZE)
            if getattr(point, name) > getattr(group[0], name) * (1 + slack):
                yield group
                group = []
        group.append(point)
    if group:
        yield group


def _has_blown_up(point: Point, best: Point) -> bool:
    """Judge a table's row, which has no curve. With a lower rate, it has only learned slowly."""
    is_far = bool(point.loss and best.loss and point.loss > _BLOWN_UP * best.loss)
    return is_far and not point.run_id and (point.lr or 0) >= (best.lr or 0)


def _rung(points: list[Point]) -> Rung:
    best = min(points, key=lambda point: point.loss or math.inf)
    points = [replace(p, outcome=DIVERGED) if _has_blown_up(p, best) else p for p in points]
    seeds = grouped(points, lambda point: (point.lr, point.batch, settings_key(point.others)))
    settings = sorted(
        map(Setting, seeds.values()), key=lambda s: (s.loss, s.first.lr or 0, s.first.batch or 0)
    )
    params, tokens = (
        statistics.median_low(getattr(point, name) for point in points)
        for name in ("params", "tokens")
    )
    return Rung(params, tokens, settings)


def seed_noise(rungs: Sequence[Rung]) -> Noise | None:
    """Pool the spread between seeds, over the settings that are near the best of their rung."""
    noise = Noise.pooled(
        setting.losses
        for rung in rungs
        for setting in rung.finished
        if setting.loss <= _NEAR * rung.settings[0].loss
    )
    return noise if noise and noise.share else None  # rows that repeat exactly are no seeds
