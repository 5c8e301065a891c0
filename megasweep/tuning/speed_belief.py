"""What the measured times say about the untried ones.

A time is the sum of its predicted parts, each off by a factor that is learnt, times what the
prediction cannot see. That rest is a Gaussian process, in which layouts that are alike err alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megasweep.tuning.candidates import Candidate

Floats = NDArray[np.float64]


class Doubts(NamedTuple):
    """Standard deviations, of logarithms."""

    overall: float = 0.3
    compute: float = 0.1
    inside_nodes: float = 0.5
    across_nodes: float = 1.0
    bubble: float = 0.3
    alike: float = 0.15
    own: float = 0.05  # of one layout alone
    noise: float = 0.03  # from one run to the next
    reach: float = 2.0  # in doublings of a size, over which layouts stop being alike


_ROUNDS = 6
_SURPRISE = 2.0  # in standard deviations. A run that is slower still may have had a bad node.


class Belief(NamedTuple):
    """Of each candidate's logarithm of its time."""

    mean: Floats
    deviation: Floats


class SpeedModel:
    def __init__(self, candidates: Sequence[Candidate], doubts: Doubts) -> None:
        d = self._doubts = doubts
        self._parts = np.array([_parts(candidate) for candidate in candidates])
        links = [d.inside_nodes, d.across_nodes] * 4
        self._variances = np.square([d.compute, d.bubble, d.inside_nodes, *links])
        self._places = _places(candidates) / d.reach

    def belief(self, times: Mapping[int, Sequence[float]]) -> Belief:
        """Gauss-Newton on the factors, with the process as the errors' covariance."""
        d, seen = self._doubts, list(times)
        measured = np.array([np.log(times[index]).mean() for index in seen])
        noise = d.own**2 + np.array([d.noise**2 / len(times[index]) for index in seen])
        rest = self._rest(seen)
        factors, blame = np.zeros(len(self._variances)), np.ones(len(seen))
        for _ in range(_ROUNDS):
            logs, shares = _linearised(self._parts[seen], factors)
            covariance = (shares * self._variances) @ shares.T + rest[seen] + np.diag(noise * blame)
            inverse = np.linalg.inv(covariance)
            weights = inverse @ (measured - logs + shares @ factors)
            factors += 0.7 * (self._variances * (shares.T @ weights) - factors)
            slowness = weights * noise * blame / np.sqrt(noise)
            blame = np.maximum(slowness / _SURPRISE, 1) ** 2
        logs, all_shares = _linearised(self._parts, factors)
        across = (all_shares * self._variances) @ shares.T + rest
        prior = all_shares**2 @ self._variances + d.overall**2 + d.alike**2 + d.own**2
        return Belief(
            mean=logs - all_shares @ factors + across @ weights,
            deviation=np.sqrt(np.maximum(prior - ((across @ inverse) * across).sum(1), d.own**2)),
        )

    def _rest(self, seen: list[int]) -> Floats:
        distances = np.zeros((len(self._places), len(seen)))
        for axis in self._places.T:
            distances += np.abs(axis[:, None] - axis[seen])
        covariance: Floats = self._doubts.overall**2 + self._doubts.alike**2 * np.exp(-distances)
        return covariance


def _linearised(parts: Floats, factors: Floats) -> tuple[Floats, Floats]:
    scaled = parts * np.exp(factors)
    totals = scaled.sum(axis=1)
    return np.log(totals), scaled / totals[:, None]


def _parts(candidate: Candidate) -> list[float]:
    """A kind of communication has one factor inside nodes, and another across them."""
    at, time = candidate.layout, candidate.time
    spans = (
        (time.tp, at.tp),
        (time.cp + time.ep, max(at.tp * at.cp, at.etp * at.ep)),
        (time.dp, at.gpus // at.pp),
        (time.pp, at.gpus),
    )
    parts = [time.compute, time.bubble, time.optimizer]
    for seconds, ranks in spans:
        parts += [0, seconds] if ranks > candidate.gpus_per_node else [seconds, 0]
    return parts


def _places(candidates: Sequence[Candidate]) -> Floats:
    """Sizes count in doublings, and any other choice as one."""
    columns = []
    for values in zip(*(candidate.layout for candidate in candidates), strict=True):
        if all(type(value) is int for value in values):
            columns.append([math.log2(value) for value in values])
        else:
            columns += [[(v == one) / 2 for v in values] for one in dict.fromkeys(values)]
    for trait in dict.fromkeys(trait for candidate in candidates for trait in candidate.traits):
        columns.append([trait in candidate.traits for candidate in candidates])
    places = np.array(columns, dtype=float).T
    return places[:, np.ptp(places, axis=0) > 0]
