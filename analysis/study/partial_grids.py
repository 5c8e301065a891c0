"""Rungs that swept less than the others, as large sizes often do, and what that cost their loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megasweep.analysis.runs.timing import Floats
from megasweep.analysis.study.extent import Undetermined
from megasweep.analysis.study.power_laws import PowerLaw, power_law
from megasweep.analysis.study.rungs import AXES, Rung


@dataclass(frozen=True)
class Grids:
    rungs: Sequence[Rung]

    @cached_property
    def axes(self) -> list[str]:
        """The settings that at least two rungs have swept in full."""
        return [axis for axis in AXES if sum(axis in r.swept_axes for r in self.rungs) > 1]

    @cached_property
    def full(self) -> list[Rung]:
        return [rung for rung in self.rungs if set(self.axes) <= set(rung.swept_axes)]

    @cached_property
    def partial(self) -> list[Rung]:
        full = set(self.full)
        return [rung for rung in self.rungs if full and rung not in full]

    def law(self, axis: str) -> PowerLaw:
        """The best rate at one given batch is not the best rate, so full grids go first."""
        of_all = power_law(self.rungs, axis)
        try:
            of_full = power_law(self.full, axis) if self.partial else of_all
        except Undetermined:
            return of_all
        return of_full if of_full.extent.is_line <= of_all.extent.is_line else of_all

    @cached_property
    def excess(self) -> dict[Rung, float | None]:
        """For each partial rung, the logarithm of its loss over a full grid's, if that is known."""
        found = [r.curvature for r in self.full if r.swept_axes == self.axes]
        known = [matrix for matrix in found if matrix is not None and len(matrix) == len(self.axes)]
        if not (self.partial and known):
            return dict.fromkeys(self.partial)
        curvature = np.median(known, axis=0)
        if np.linalg.eigvalsh(curvature).min() <= 0:
            return dict.fromkeys(self.partial)
        try:
            laws = {axis: self.law(axis) for axis in self.axes}
        except Undetermined:
            return dict.fromkeys(self.partial)
        inverse = np.linalg.inv(curvature).astype(float)
        return {rung: _excess(rung, laws, inverse) for rung in self.partial}


def _excess(rung: Rung, laws: dict[str, PowerLaw], inverse_curvature: Floats) -> float | None:
    """Go up the others' valley from the laws' optimum to the values at which this rung was held."""
    place, offsets = np.log([rung.params, rung.tokens]), {}
    for number, (axis, law) in enumerate(laws.items()):
        if axis not in rung.swept_axes:
            held = getattr(rung.settings[0].first, axis)
            if not (held and law.extent.covers(place)):
                return None
            offsets[number] = math.log(held / law.at(place))
    away, block = np.array([*offsets.values()]), np.ix_([*offsets], [*offsets])
    return float(away @ np.linalg.solve(inverse_curvature[block], away) / 2)
