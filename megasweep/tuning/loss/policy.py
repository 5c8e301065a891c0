"""Decide what a search for loss launches next, within its budget."""

import itertools
import statistics
from collections.abc import Collection, Iterator
from functools import cached_property

from megasweep.analysis.study.scores import Measure, final_loss
from megasweep.tuning.budget import ASSUMED_STARTUP_S, HOUR, Budget, Stop
from megasweep.tuning.loss.candidates import Candidates, LossTrials
from megasweep.tuning.loss.sampling import Result, proposals
from megasweep.tuning.loss.space import BATCH, LossSpace
from megasweep.tuning.loss.standings import Standings
from megasweep.tuning.trials import Key, Outcome

_MOST_DRAWS = 300  # for one new point, before the task counts as exhausted
_MOST_REFUSALS = 50  # in a row


class LossPolicy:
    """It adds the points that it draws to `candidates`."""

    def __init__(
        self,
        space: LossSpace,
        candidates: Candidates,
        trials: LossTrials,
        again: Collection[Key] = (),
    ) -> None:
        self._space, self._tune = space, space.job.tune
        self._candidates = candidates
        self._again = [key for key in again if not candidates.all[key.option].refusal]
        self._under_way = [trial.key for trial in trials.that(Outcome.UNDER_WAY)]
        self._limit_met: Stop | None = None
        self.trials, self.budget = trials, Budget(self._tune, space.folder, trials)

    def next_runs(self, slots: int) -> list[Key]:
        """Choose up to `slots` runs: retries first, then new points, and last the finalists."""
        chosen: list[Key] = []
        for key in self._again:
            if len(chosen) < slots and self._fits(key, chosen):
                chosen.append(key)
        tasks = list(range(len(self._space.tasks)))
        while len(chosen) < slots and tasks:
            task = min(tasks, key=lambda task: self._launches_of(task, chosen))
            if (new := self._proposal(task, chosen)) and self._fits(new, chosen):
                chosen.append(new)
            else:
                tasks.remove(task)
        if all(key.repeat for key in (*self._under_way, *chosen)):  # the finalists are known
            for key in self._finals():
                if len(chosen) < slots and self._fits(key, chosen):
                    chosen.append(key)
        return chosen

    def stop(self) -> Stop:
        return self._limit_met or Stop.EXHAUSTED

    @cached_property
    def standings(self) -> list[Standings]:
        """One for each task."""
        launched = self.trials.of_candidate
        return [
            Standings({n: launched[n] for n in options if n in launched}, self._tune.finalists)
            for options in map(self._options_of, range(len(self._space.tasks)))
        ]

    @property
    def missing_repeats(self) -> int:
        return len(list(self._finals()))

    def _options_of(self, task: int) -> list[int]:
        return [n for n, candidate in enumerate(self._candidates.all) if candidate.task == task]

    def _launches_of(self, task: int, chosen: list[Key]) -> int:
        keys = (Key(option, 0) for option in self._options_of(task))
        return sum(key in self.trials.by_key or key in chosen for key in keys)

    def _proposal(self, task: int, chosen: list[Key]) -> Key | None:
        """Return a point that was drawn and not launched, or else draw one that can run."""
        for key in (Key(option, 0) for option in self._options_of(task)):
            is_taken = key in self.trials.by_key or key in chosen
            if not (is_taken or self._candidates.all[key.option].refusal):
                return key
        while not self._is_hopeless(task) and self._draw(task):
            if not self._candidates.all[-1].refusal:
                return Key(len(self._candidates.all) - 1, 0)
        return None

    def _is_hopeless(self, task: int) -> bool:
        last = [self._candidates.all[n] for n in self._options_of(task)[-_MOST_REFUSALS:]]
        return len(last) == _MOST_REFUSALS and all(candidate.refusal for candidate in last)

    def _draw(self, task: int) -> bool:
        space, candidates = self._space, self._candidates
        seen = [candidate.values for candidate in candidates.all]
        trainings = {candidates.training(one) for one in candidates.all if one.plans}
        results = list(filter(None, map(self._result, self._options_of(task))))
        drawn = proposals(space.dimensions, results, [self._tune.seed, task])
        for values in (space.tasks[task] | one for one in itertools.islice(drawn, _MOST_DRAWS)):
            if values not in seen:
                seen.append(values)
                if candidates.training(new := candidates.new(values)) not in trainings:
                    candidates.all.append(new)
                    return True
        return False

    def _result(self, option: int) -> Result:
        """Only the first seed is told, so that all points are judged alike."""
        candidate = self._candidates.all[option]
        if not (own := self.trials.of_candidate.get(option)):
            outcome = Outcome.FAILED if candidate.refusal else Outcome.UNDER_WAY
            return Result(candidate.values, outcome)
        trial = own[0]
        if trial.outcome == Outcome.PRUNED and (run := trial.measured):
            percent = 100 * (run.last_iteration or 0) / trial.run.settings["train.train_iters"]
            loss = final_loss(run, Measure.TRAINING)
            return Result(candidate.values, trial.outcome, loss, 5 * round(percent / 5))
        # A run that the cluster lost says nothing about its settings.
        outcome = Outcome.UNDER_WAY if trial.outcome == Outcome.LOST else trial.outcome
        return Result(candidate.values, outcome, trial.loss)

    def _finals(self) -> Iterator[Key]:
        """Yield the finalists' repeats seed by seed, so that an early end leaves them even."""
        for repeat in range(1, self._tune.seeds(1)):
            for standings in self.standings:
                keys = (Key(option, repeat) for option in standings.finalists)
                yield from (key for key in keys if key not in self.trials.by_key)

    def _fits(self, key: Key, chosen: list[Key]) -> bool:
        """Whether `key` can be launched after the running and the chosen runs."""
        budget, tune, by_key = self.budget, self._tune, self.trials.by_key
        is_new = self._candidates.plan(key).runs[0].id not in self.trials.found.states
        runs_left = budget.runs_left - is_new - sum(other not in by_key for other in chosen)
        hours_left = budget.hours_left - sum(map(self._cost, (*chosen, key)))
        for other in self._under_way:
            hours_left -= max(self._cost(other) - budget.hours_of(by_key[other].run), 0)
        if not key.repeat:
            repeats = len(self._space.tasks) * tune.finalists * (tune.seeds(1) - 1)
            runs, hours = budget.kept_for(repeats, self._cost(key))
            runs_left, hours_left = runs_left - runs, hours_left - hours
        if is_new and runs_left < 0:
            self._limit_met = Stop.MAX_RUNS
        elif hours_left < 0:
            self._limit_met = Stop.MAX_GPU_HOURS
        return hours_left >= 0 and not (is_new and runs_left < 0)

    def _cost(self, key: Key) -> float:
        """Return the GPU-hours that a run is expected to take if it goes to its end."""
        if not self._tune.max_gpu_hours:
            return 0
        run, task = self._candidates.plan(key).runs[0], self._candidates.all[key.option].task
        own = (self.trials.of_candidate.get(option, []) for option in self._options_of(task))
        finished = [t.run for trials in own for t in trials if t.outcome == Outcome.FINISHED]
        alike = [other for other in finished if other.settings[BATCH] == run.settings[BATCH]]
        if finished:
            return statistics.median(map(self.budget.hours_of, alike or finished))
        return (run.pred_gpu_hours or 0) + run.gpus * ASSUMED_STARTUP_S[run.device] / HOUR
