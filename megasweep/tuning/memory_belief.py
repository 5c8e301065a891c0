"""The chance that a layout fits, given which others did."""

from collections.abc import Collection, Sequence

import numpy as np
from scipy.special import ndtr

from megasweep.tuning.candidates import Candidate
from megasweep.tuning.speed_belief import Floats

# The logarithm of the predicted share at which runs really stop fitting. It is near 0 for Megatron,
# and lower for a trainer or a cluster that needs more than is counted.
_LIMITS = np.linspace(-1.2, 0.3, 76)
_PRIOR = 0.7 * np.exp(-0.5 * (_LIMITS / 0.08) ** 2) + 0.3 * np.exp(-0.5 * (_LIMITS / 0.3) ** 2) * (
    _LIMITS < 0.1
)
_OWN_ERROR = 0.08  # of one layout's peak
_FLUKE = 0.02  # an out-of-memory that has another cause, such as a neighbour's leftovers


class MemoryModel:
    def __init__(self, candidates: Sequence[Candidate]) -> None:
        shares = np.log([candidate.memory_share or 1e-3 for candidate in candidates])
        self._fits = ndtr((_LIMITS - shares[:, None]) / _OWN_ERROR) * (1 - _FLUKE)

    def chances(self, fitted: Collection[int], overflowed: Collection[int]) -> Floats:
        evidence = np.log(self._fits[list(fitted)] + 1e-6).sum(axis=0)
        evidence += np.log1p(-self._fits[list(overflowed)]).sum(axis=0)
        weights = _PRIOR * np.exp(evidence - evidence.max())
        chances: Floats = self._fits @ (weights / weights.sum())
        return chances
