"""Which steps stand for a run's speed, and how well their median is known."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from megasweep.analysis.logs.launch import Launch
from megasweep.analysis.runs.profiled_steps import profiled_ranges

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The median lies between the second and eighth of 9 samples 96% of the time, and within the
# range of 6 samples 97% of the time, whatever their distribution.
_STRETCHES, _FEWEST_FOR_A_RANGE = 9, 6
_PRINTED_MS = 0.1  # Megatron's resolution


class Estimate(NamedTuple):
    """A value, with its 95% interval where there were enough steps for one."""

    value: float
    low: float | None = None
    high: float | None = None

    def overlaps(self, other: "Estimate") -> bool:
        if self.low is None or self.high is None or other.low is None or other.high is None:
            return self.value == other.value
        return self.low <= other.high and other.low <= self.high

    def ratio_to(self, other: "Estimate") -> "Estimate":
        """Divide by `other`. The ratio's interval holds 1 exactly when the two overlap."""
        if self.low is None or self.high is None or not (other.low and other.high):
            return Estimate(self.value / other.value)
        return Estimate(self.value / other.value, self.low / other.high, self.high / other.low)

    def inverse(self, amount: float) -> "Estimate":
        """Divide `amount` by this estimate, as from a time to a rate."""
        if not (self.low and self.high):
            return Estimate(amount / self.value)
        return Estimate(amount / self.value, amount / self.high, amount / self.low)


def column(name: str, *launches: Launch) -> Floats:
    parts = [np.frombuffer(launch.steps[name], dtype=np.float64) for launch in launches]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)  # one long log is not copied


def timed_steps(launch: Launch, measure: str) -> Mask:
    """Select the steps with a usable `measure`, without warm-up or steps that did other work."""
    values, lines = column(measure, launch), len(launch.steps)
    timed = np.isfinite(values) & (values > 0)
    if launch.timing:  # the harness has warmed up already
        return timed
    timed[: max(1, min(max(2, lines // 10), 10, lines - 1))] = False
    if not lines:
        return timed
    observed = np.searchsorted(column("iteration", launch), launch.observed_at)
    timed[observed[observed < lines]] = False
    for steps in profiled_ranges(launch):  # a line covers the steps since the one before it
        first, last = np.searchsorted(column("iteration", launch), steps)
        timed[first : last + 1] = False
    batches = column("global_batch_size", launch)
    for unusual in (
        (batches < batches[-1]) | (batches > batches[-1]),  # the batch was still ramping up
        column("skipped_iterations", launch) > 0,
        _follows_a_pause(launch),
    ):
        if (timed & ~unusual).any():  # with a long log interval, every line may have one
            timed &= ~unusual
    return timed


def _follows_a_pause(launch: Launch) -> Mask:
    """Evaluation and saving come after a step's line, so they disturb the next line."""
    pauses = [*launch.saved_at, *(v.iteration for v in launch.validations if v.iteration)]
    follows = np.zeros(len(launch.steps) + 1, dtype=bool)
    follows[np.searchsorted(column("iteration", launch), pauses, side="right")] = True
    return follows[:-1]


def _median(values: Floats) -> float:
    """numpy's own takes ten times as long on a few values, and a report needs ten for each run."""
    ordered = np.sort(values)
    return float(ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2


def median_of(values: Floats, resolution: float = _PRINTED_MS) -> Estimate:
    """Estimate the median. Nearby steps are correlated, so the interval uses whole stretches."""
    median = float(np.median(values))
    if len(values) < 2:
        return Estimate(median)
    if len(values) >= _STRETCHES:
        medians = sorted(map(_median, np.array_split(values, _STRETCHES)))
        low, high = medians[1], medians[-2]
    elif len(values) >= _FEWEST_FOR_A_RANGE:
        low, high = float(values.min()), float(values.max())
    else:
        error = float(values.std(ddof=1)) / math.sqrt(len(values))
        reach = float(stdtrit(len(values) - 1, 0.975)) * error
        low, high = median - reach, median + reach
    rounding = resolution / 2
    return Estimate(median, max(min(low, median - rounding), 0), max(high, median + rounding))
