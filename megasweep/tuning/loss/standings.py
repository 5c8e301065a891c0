"""Which of one task's points has the lowest loss, and which are trained on further seeds."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property

from megasweep.analysis.study.points import Point
from megasweep.analysis.study.rungs import Rung, Setting, seed_noise
from megasweep.tuning.loss.candidates import LossTrial
from megasweep.tuning.trials import Outcome

_ANSWERS = (Outcome.FINISHED, Outcome.PRUNED, Outcome.DIVERGED)


class Standings:
    """Only a point that has finished on each seed that counts has a place."""

    def __init__(self, trials: Mapping[int, Sequence[LossTrial]], most_finalists: int) -> None:
        self._trials = trials
        firsts = {option: own[0].loss for option, own in trials.items() if own[0].loss}
        self._by_first_seed = sorted(firsts, key=firsts.__getitem__)
        self.finalists = self._by_first_seed[:most_finalists]

    @cached_property
    def _seeds(self) -> int:
        """A seed moves all losses, so it counts only once every finalist has an answer on it."""
        answered = {
            trial.key
            for option in self.finalists
            for trial in self._trials[option]
            if trial.outcome in _ANSWERS
        }
        return next(
            repeat
            for repeat in itertools.count(1)
            if not (self.finalists and all((n, repeat) in answered for n in self.finalists))
        )

    def counted(self, option: int) -> Sequence[LossTrial]:
        return self._trials[option][: self._seeds if option in self.finalists else 1]

    @cached_property
    def _settings(self) -> dict[int, Setting]:
        return {
            option: Setting([Point(name="", params=0, tokens=0, loss=t.loss) for t in trials])
            for option in self._by_first_seed
            for trials in [self.counted(option)]
            if all(trial.loss for trial in trials)
        }

    def loss(self, option: int) -> float:
        return self._settings[option].loss

    @cached_property
    def ranking(self) -> list[int]:
        return sorted(self._settings, key=lambda n: (n not in self.finalists, self.loss(n)))

    @property
    def ties(self) -> list[int]:
        """The finalists that the spread between seeds cannot tell from the best."""
        rung = Rung(0, 0, [self._settings[n] for n in self.ranking if n in self.finalists])
        tied = rung.ties(seed_noise([rung]))
        return [option for option in self.ranking if self._settings[option] in tied]
