"""The spread between repeats of one setting, and the ties that it leaves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Noise:
    """How far a seed moves a loss or a step time."""

    share: float  # the standard deviation
    freedom: int

    @classmethod
    def pooled(cls, repeats: Iterable[Sequence[float]]) -> Self | None:
        """Pool the spread over the repeats of several settings. Without repeats there is none."""
        logs = [np.log(own) for own in repeats if len(own) > 1]
        freedom = sum(len(own) - 1 for own in logs)
        squares = sum(len(own) * float(own.var()) for own in logs)
        return cls(math.sqrt(squares / freedom), freedom) if freedom else None

    def explains(self, ratio: float, repeats: int, other_repeats: int) -> bool:
        """Whether a t-test at 95% puts the ratio of a mean to a lower one down to chance."""
        error = self.share * math.sqrt(1 / repeats + 1 / other_repeats)
        return math.log(ratio) <= float(stdtrit(self.freedom, 0.975)) * error + _ROUNDING
