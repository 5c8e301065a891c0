"""The swept settings of a search for loss: intervals, and lists of choices."""

import math
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override

from megasweep.sweeps.config.compose import elements
from megasweep.sweeps.config.hydra_internals import with_value
from megasweep.sweeps.errors import UsageError

Value = float | str  # a number of an interval, or a choice as it is typed
Values = dict[str, Value]  # by config key

_RESOLUTION = 100  # an interval is cut into at least this many parts
_MOST_PROBES = 8
_MOST_CHOICES = 1000
_EDGE = 0.05  # of an interval, at each end


@dataclass(frozen=True, eq=False)
class Interval:
    """Both ends belong to it, as in Hydra's own Optuna sweeper."""

    override: Override
    low: float
    high: float
    is_log: bool
    unit: int | None  # if its values are whole numbers, what they are multiples of

    @property
    def key(self) -> str:
        return self.override.key_or_group

    @property
    def middle(self) -> float:
        return self.at(0.5)

    @property
    def probes(self) -> list[Value]:
        return [self.at(0), self.at(1)]

    def at(self, share: float) -> float:
        if self.is_log:
            return self.rounded(self.low * (self.high / self.low) ** share)
        return self.rounded(self.low + share * (self.high - self.low))

    def place(self, value: Value) -> list[float]:
        """The inverse of `at`."""
        if self.is_log:  # a result from before the interval was moved may be 0
            return [math.log(max(float(value) / self.low, 1e-9), self.high / self.low)]
        return [(float(value) - self.low) / (self.high - self.low)]

    def rounded(self, value: float) -> float:
        """Keep only the digits that matter, since they go into names and commands."""
        if self.unit:
            least, most = math.ceil(self.low / self.unit), math.floor(self.high / self.unit)
            return self.unit * min(max(round(value / self.unit), least), most)
        width = value * math.log(self.high / self.low) if self.is_log else self.high - self.low
        digits = -math.floor(math.log10(width / _RESOLUTION))
        return min(max(round(value, digits), self.low), self.high)

    def holds(self, value: Value) -> bool:
        return not isinstance(value, str) and self.low <= value <= self.high

    def edge_at(self, value: Value) -> str | None:
        if isinstance(value, str):
            return None
        is_low, is_high = value <= self.at(_EDGE), value >= self.at(1 - _EDGE)
        return "lower" if is_low else "upper" if is_high else None

    def plain(self, value: Value) -> Override:
        return with_value(self.override, value)


@dataclass(frozen=True, eq=False)
class Choice:
    override: Override
    options: dict[Value, Override]
    is_ordered: bool  # they are numbers, from the smallest up

    @property
    def key(self) -> str:
        return self.override.key_or_group

    @property
    def middle(self) -> Value:
        return list(self.options)[(len(self.options) - 1) // 2 if self.is_ordered else 0]

    @property
    def probes(self) -> list[Value]:
        values = list(self.options)
        stride = math.ceil(len(values) / _MOST_PROBES) if self.is_ordered else 1
        return list(dict.fromkeys([*values[::stride], values[-1]]))

    def at(self, share: float) -> Value:
        return list(self.options)[min(int(share * len(self.options)), len(self.options) - 1)]

    def place(self, value: Value) -> list[float]:
        """Choices without an order are all equally far apart."""
        if self.is_ordered:
            return [list(self.options).index(value) / max(len(self.options) - 1, 1)]
        return [0.5 * (value == option) for option in self.options]

    def holds(self, value: Value) -> bool:
        return value in self.options

    def plain(self, value: Value) -> Override:
        return self.options[value]


Dimension = Interval | Choice


def dimension_of(override: Override) -> Dimension:
    sweep: Any = override.value()
    if isinstance(sweep, IntervalSweep):
        return _interval(override, sweep)
    listed = elements(override, at_most=_MOST_CHOICES + 1)
    if len(listed) > _MOST_CHOICES:
        raise UsageError(
            f"{override.key_or_group} has over {_MOST_CHOICES:,} values. Give it an interval()."
        )
    values: list[Any] = [one.value() for one in listed]
    if all(type(value) in (int, float) for value in values):
        by_number = dict(zip(values, listed, strict=True))
        return Choice(override, {value: by_number[value] for value in sorted(by_number)}, True)
    return Choice(override, {str(one.input_line).partition("=")[2]: one for one in listed}, False)


def _interval(override: Override, sweep: IntervalSweep) -> Interval:
    low, high, line = sweep.start or 0, sweep.end or 0, str(override.input_line).lstrip("+")
    if unknown := sorted(sweep.tags - {"log"}):
        raise UsageError(f"{line} has the tag {unknown[0]}. The only one is log.")
    if not (low < high and math.isfinite(high - low)):
        raise UsageError(f"{line} needs two different finite ends, with the lower one first.")
    if sweep.tags and low <= 0:
        raise UsageError(f"{line} is on a log scale, so its lower end has to be above 0.")
    return Interval(override, low, high, bool(sweep.tags), 1 if isinstance(low, int) else None)
