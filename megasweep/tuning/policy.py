"""Decide what a search launches next, within its budget."""

import statistics
from collections.abc import Collection, Iterator, Set
from functools import cached_property

from megasweep.sweeps.prediction.predictor import capacity_gib
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.tuning.budget import ASSUMED_STARTUP_S, HOUR, Budget, Stop, seconds_of
from megasweep.tuning.search import SAFE_SHARE, Search
from megasweep.tuning.space import Space
from megasweep.tuning.trials import Key, Outcome, Standings, Trial, Trials

_MIB_IN_GIB = 1024
_USUAL_SEEDS = 3
_REFERENCES_TRIED = 3


class Policy:
    """Decides what to launch next, from one state of the sweep folder.

    `again` are the runs to launch once more, and `refused` the options that Megatron refuses.
    """

    def __init__(
        self,
        space: Space,
        trials: Trials,
        again: Collection[Key] = (),
        refused: Set[int] = frozenset(),
    ) -> None:
        self._space, self._trials, self._refused = space, trials, refused
        self._again = [key for key in again if key.option not in refused]
        self._tune = space.job.tune
        self._under_way = [trial.key for trial in trials.that(Outcome.UNDER_WAY)]
        self._seeds, self.standings = self._tune.seeds(_USUAL_SEEDS), Standings(trials.timed)
        self.budget = Budget(self._tune, SweepFolder(space.out), trials)

    @cached_property
    def search(self) -> Search:
        search = Search(self._space.candidates)
        for trial in self._trials:
            option, outcome = trial.key.option, trial.outcome
            if option in self._trials.timed:
                if trial.seconds:
                    search.timed(option, trial.seconds)
                    search.peaked(option, self._peak_share(trial))
            elif outcome == Outcome.OUT_OF_MEMORY:
                search.out_of_memory(option)
            elif outcome != Outcome.UNDER_WAY and trial.key not in self._again:
                search.failed(option)  # which only keeps it from being proposed
        for option in self._refused:
            search.refused(option)
        return search

    def _peak_share(self, trial: Trial) -> float:
        """Return a run's measured share of memory, or 0 if its log does not tell."""
        run, hardware = trial.measured, self._space.job.hardware
        capacity = None if hardware.is_cpu else capacity_gib(hardware)
        if not (run and run.peak_memory_mb and capacity):
            return 0
        share = run.peak_memory_mb / _MIB_IN_GIB / capacity
        # A peak that was read before the optimizer's state existed is only a lower bound.
        predicted = self._space.candidates[trial.key.option].memory_share or 0
        return 0 if run.peak_memory_is_early and share < predicted else share

    def likely_options(self, count: int) -> list[int]:
        """Return some options that may be launched soon."""
        return self.search.promising(count) + self._references()[:count]

    def next_runs(self, slots: int) -> list[Key]:
        """Choose up to `slots` runs: retries first, then new layouts, and last the finalists."""
        chosen: list[Key] = []
        for key in self._again:
            if len(chosen) < slots and not self._limit(key, chosen):
                chosen.append(key)
        while len(chosen) < slots and (new := self._proposal(chosen)):
            if self._limit(new, chosen, spares_repeats=True):
                break
            chosen.append(new)
        if all(key.repeat for key in (*self._under_way, *chosen)):  # the finalists are known
            for key in self._finals():
                if len(chosen) < slots and not self._limit(key, chosen):
                    chosen.append(key)
        return chosen

    def stop(self) -> Stop:
        """Say why the search ends, once nothing is under way and `next_runs` is empty."""
        if key := next(iter(self._again), None) or self._proposal([]):
            return self._limit(key, [], spares_repeats=True) or Stop.MAX_GPU_HOURS
        tried = {trial.key.option for trial in self._trials}
        if len(tried | self._refused) == len(self._space.options):
            return Stop.EXHAUSTED
        return Stop.SETTLED if self._trials.timed else Stop.NOTHING_FITS

    @property
    def missing_repeats(self) -> int:
        return sum(key.repeat > 0 for key in self._finals())

    def _proposal(self, chosen: list[Key]) -> Key | None:
        pending = [key.option for key in (*self._under_way, *self._again, *chosen)]
        option = self.search.next_launch(pending)
        return None if option is None else Key(option, 0)

    def _finals(self) -> Iterator[Key]:
        """Yield the finalists' repeats seed by seed, so that an early end leaves them even."""
        if not self._trials.timed:
            return
        references = (Key(option, 0) for option in self._references()[:_REFERENCES_TRIED])
        if reference := next((key for key in references if key not in self._trials.by_key), None):
            yield reference
            if not self._limit(reference, []):
                return
        judged = self.standings.judged(self._tune.finalists)
        for repeat in range(1, self._seeds):
            keys = (Key(e.option, repeat) for e in self.standings.entrants if e in judged)
            yield from (key for key in keys if key not in self._trials.by_key)

    def _references(self) -> list[int]:
        """Return options to add if a verdict lacks its two, one in the highest precision."""
        options, candidates, timed = self._space.options, self._space.candidates, self._trials.timed
        highest = min(option.precision_order for option in options)
        precise = [n for n, option in enumerate(options) if option.precision_order == highest]
        if not timed or (len(timed) > 1 and not timed.keys().isdisjoint(precise)):
            return []
        allowed = (n for n in precise if n not in self._refused)
        shares = self.search.expected_shares()
        safe = (n for n in allowed if shares[n] <= SAFE_SHARE)
        return sorted(safe, key=lambda n: candidates[n].time.total)

    def _limit(self, key: Key, chosen: list[Key], *, spares_repeats: bool = False) -> Stop | None:
        """Return the limit that launching `key` would break, after the running and chosen runs."""
        budget, tune = self.budget, self._tune
        runs_left, hours_left = budget.runs_left, budget.hours_left
        runs_left -= sum(new not in self._trials.by_key for new in (*chosen, key))
        hours_left -= sum(map(self._cost, (*self._under_way, *chosen, key)))
        if spares_repeats and (winner := self.standings.winner):
            repeats = (tune.finalists + 1) * (self._seeds - 1)
            runs, hours = budget.kept_for(repeats, self._cost(Key(winner.option, 1)))
            runs_left, hours_left = runs_left - runs, hours_left - hours
        if runs_left < 0 and key not in self._trials.by_key:
            return Stop.MAX_RUNS
        return Stop.MAX_GPU_HOURS if hours_left < 0 else None

    def _cost(self, key: Key) -> float:
        """Return the GPU-hours that a run of this option is expected to take."""
        job = self._space.job
        if not self._tune.max_gpu_hours:
            return 0
        has_basis = job.hardware.has_speeds or self._trials.timed
        step_s = self.search.expected_seconds(key.option) if has_basis else 0
        return job.gpus[0] * (self._startup_s + job.tune.steps * step_s) / HOUR

    @cached_property
    def _startup_s(self) -> float:
        """The seconds that a run takes beyond its steps."""
        job = self._space.job
        seen = [
            max(seconds_of(trial.state.attempt) - job.tune.steps * trial.seconds, 0)
            for trial in self._trials.that(Outcome.TIMED)
            if trial.state.attempt and trial.seconds
        ]
        return statistics.median(seen) if seen else ASSUMED_STARTUP_S[job.hardware.device]
