"""Which sizes and budgets a set of rungs covers, and so what a law can be fitted to."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from megasweep.analysis.runs.timing import Floats, Mask
from megasweep.analysis.study.rungs import Rung

_DISTINCT = math.log(1.1)  # sizes or budgets that are closer count as one
_ON_THE_LINE = math.log(1.2)


class Undetermined(Exception):
    """The data cannot determine a law. The message says why, and what to add."""


@dataclass(frozen=True)
class Extent:
    logs: Floats  # a row of the logarithms of parameters and tokens for each rung

    @classmethod
    def of(cls, rungs: Sequence[Rung]) -> "Extent":
        return cls(np.log([[rung.params, rung.tokens] for rung in rungs]).reshape(-1, 2))

    @cached_property
    def centre(self) -> Floats:
        return np.asarray(self.logs.mean(axis=0))

    def levels(self, axis: int) -> int:
        """Count the distinct sizes (axis 0) or budgets (axis 1)."""
        found: list[float] = []
        for value in np.sort(self.logs[:, axis]):
            if not found or value - found[-1] > _DISTINCT:
                found.append(value)
        return len(found)

    @cached_property
    def _directions(self) -> Floats:
        return np.asarray(np.linalg.eigh(np.cov(self.logs.T, bias=True))[1].T[::-1])

    @cached_property
    def is_line(self) -> bool:
        """Whether size and budget only move together, as with one number of tokens a parameter."""
        is_fixed = self.levels(0) == 1 or self.levels(1) == 1
        return is_fixed or float(np.ptp(self.logs @ self._directions[1])) < _ON_THE_LINE

    @property
    def leading(self) -> int:
        """The axis by which places on the line are told apart: size, unless there is only one."""
        return int(self.levels(0) == 1)

    @property
    def axes(self) -> list[int]:
        return [self.leading] if self.is_line else [0, 1]

    def other_on_line(self, place: Floats) -> float:
        """Return the logarithm that the other axis has on the line, at this place."""
        along, across = self.logs[:, self.leading], self.logs[:, 1 - self.leading]
        return float(np.polyval(np.polyfit(along, across, 1), place[self.leading]))

    def covers(self, place: Floats) -> bool:
        """Whether a law over these rungs says anything about a place."""
        if not self.is_line:
            return True
        return bool(abs(place[1 - self.leading] - self.other_on_line(place)) <= _ON_THE_LINE)

    def beyond(self, place: Floats) -> Floats:
        """Return the doublings of size and of budget by which a place lies outside the rungs."""
        outside = np.maximum(place - self.logs.max(axis=0), self.logs.min(axis=0) - place)
        return np.asarray(np.maximum(outside, 0) / math.log(2))

    @property
    def is_largest(self) -> Mask:
        along = self.logs[:, self.leading]
        return np.asarray(along > along.max() - _DISTINCT)


def lines_among(rungs: Sequence[Rung]) -> Iterator[list[Rung]]:
    """Yield the rungs that share their tokens for each parameter, their tokens, or their size."""
    logs = Extent.of(rungs).logs
    for across in (logs[:, 1] - logs[:, 0], logs[:, 1], logs[:, 0]):
        for value in np.unique(across.round(2)):
            yield list(itertools.compress(rungs, abs(across - value) < _DISTINCT / 2))
