"""A study: each series of runs as a ladder of rungs, with its laws and the forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from megasweep.analysis.comparing.seeds import Noise
from megasweep.analysis.study.laws import Forecast, Laws
from megasweep.analysis.study.points import Series
from megasweep.analysis.study.rungs import Rung, Setting, rungs_of, seed_noise


@dataclass(frozen=True)
class Ladder:
    series: Series
    target: tuple[float, float] | None = None

    @cached_property
    def rungs(self) -> list[Rung]:
        return rungs_of(self.series.points)

    @cached_property
    def noise(self) -> Noise | None:
        return seed_noise(self.rungs)

    @cached_property
    def laws(self) -> Laws:
        return Laws(self.rungs, self.target)

    @property
    def has_rivals(self) -> bool:
        return any(len(rung.settings) > 1 for rung in self.rungs)


@dataclass(frozen=True)
class Study:
    series: Sequence[Series]
    targets: Sequence[tuple[float, float]] = ()  # the parameters and tokens to forecast for
    notes: Sequence[str] = ()  # about what was read

    @cached_property
    def ladders(self) -> list[Ladder]:
        """The one with the most rungs first. The forecasts come from it."""
        ladders = (Ladder(series, next(iter(self.targets), None)) for series in self.series)
        return sorted(ladders, key=lambda one: (-len(one.rungs), -len(one.series.points)))

    @cached_property
    def forecasts(self) -> list[Forecast]:
        return [self.ladders[0].laws.forecast(*target) for target in self.targets]

    @cached_property
    def settings(self) -> dict[str, Setting]:
        """Each studied run's setting by the run's id, rung by rung and the best first."""
        return {
            point.run_id: setting
            for ladder in self.ladders
            for rung in ladder.rungs
            for setting in rung.settings
            for point in setting.points
            if point.run_id
        }
