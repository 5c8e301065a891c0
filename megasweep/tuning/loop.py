"""The loop of a search: read the folder, launch what the policy asks for, and wait."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from megasweep.analysis.formats import count
from megasweep.launchers.slurm.control import (
    cancel_jobs,
    cancel_stranded,
    settle,
    shared_setup_error,
)
from megasweep.launching.backends import Backend
from megasweep.launching.following import LONGEST_PAUSE_S, pauses
from megasweep.launching.launch import launch_missing
from megasweep.launching.progress import cause_and_log
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.store.attempts import Status
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.terminal import say
from megasweep.tuning.budget import Budget, Stop
from megasweep.tuning.trials import Key, Outcome, Trial, Trials

_TRIES = 2  # how often one command launches a run that keeps being lost


class Decider(Protocol):
    """Decides what to launch next, from one state of the sweep folder."""

    budget: Budget

    def next_runs(self, slots: int) -> list[Key]: ...

    def stop(self) -> Stop:
        """Say why the search ends, once nothing is under way and `next_runs` is empty."""


P = TypeVar("P", bound=Decider)


class Ending(NamedTuple, Generic[P]):
    trials: Trials
    policy: P
    stop: Stop
    culprit: Trial | None = None  # the run that shows the set-up error, or that was cancelled


class Loop(ABC, Generic[P]):
    """Runs a search in a sweep folder whose lock the caller holds."""

    def __init__(
        self, job: Settings, folder: SweepFolder, backend: Backend, lock: int, at_once: int
    ) -> None:
        self._job, self._folder, self._backend, self._lock = job, folder, backend, lock
        self._slots = min(at_once, job.launcher.max_parallel or at_once)
        self._launches: Counter[Key] = Counter()
        self._awaited: set[Key] = set()
        self._is_out_of_hours = False
        trials = self._read()
        trials.found.require_slurm()
        self._awaited = {trial.key for trial in trials.that(Outcome.UNDER_WAY)}
        # If no run has ever taken a step, the user may have fixed the set-up since.
        has_worked = trials.have_trained
        self._second_chances = {t.key for t in trials if t.never_stepped and not has_worked}
        if trials.by_key:
            say(f"Carrying on from {count(len(trials.by_key), 'earlier run')}.")

    @abstractmethod
    def _trials(self) -> Trials: ...

    @abstractmethod
    def _policy(self, trials: Trials, again: list[Key]) -> P:
        """`again` are the runs to launch once more."""

    @abstractmethod
    def _pass_screen(self, keys: Sequence[Key], policy: P, trials: Trials) -> bool:
        """Return whether Megatron accepts these runs. One that it refuses is not asked again."""

    @abstractmethod
    def _plan(self, key: Key) -> Plan: ...

    @abstractmethod
    def _option_name(self, option: int) -> str: ...

    @abstractmethod
    def _result(self, trial: Trial) -> str | None:
        """Return what a run has measured, in a few words."""

    def run(self) -> Ending[P]:
        while True:
            trials = self._read()
            under_way = trials.that(Outcome.UNDER_WAY)
            policy = self._policy(trials, self._to_retry(trials))
            if halt := self._reason_to_stop(trials):
                self._cancel(trials)
                return Ending(trials, policy, *halt)
            free = 0 if self._is_out_of_hours else self._slots - len(under_way)
            if keys := policy.next_runs(free):
                if self._pass_screen(keys, policy, trials):
                    self._launch(keys, policy.budget.hours_left)
            elif under_way:
                self._wait(trials)
            else:
                stop = Stop.MAX_GPU_HOURS if self._is_out_of_hours else policy.stop()
                return Ending(trials, policy, stop)

    def _read(self) -> Trials:
        """Read the trials. While Slurm does not answer, wait, or its jobs would look lost."""
        trials = self._trials()
        if self._awaited and trials.found.slurm_error:
            say(f"{trials.found.slurm_error} Still trying.")
            while trials.found.slurm_error:
                time.sleep(LONGEST_PAUSE_S)
                trials = self._trials()
        for trial in trials:
            if trial.key in self._awaited and trial.outcome != Outcome.UNDER_WAY:
                self._awaited.remove(trial.key)
                self._say_outcome(trial)
        return trials

    def _to_retry(self, trials: Trials) -> list[Key]:
        return [
            trial.key
            for trial in trials
            if (trial.outcome == Outcome.LOST and self._launches[trial.key] < _TRIES)
            or (trial.key in self._second_chances and trial.never_stepped)
        ]

    def _reason_to_stop(self, trials: Trials) -> tuple[Stop, Trial] | None:
        """Return why to stop, and the run that shows it, if this command's runs give a reason."""
        ours = [trial for trial in trials if self._launches[trial.key]]
        given_up = [t for t in trials.that(Outcome.LOST) if self._launches[t.key] >= _TRIES]
        limit = self._job.launcher.stop_after_failures
        if without_start := [trial for trial in given_up if trial.lacks_start]:
            return Stop.SETUP_ERROR, without_start[0]
        if limit and not trials.have_trained:
            if shared_setup_error([trial.state for trial in ours], limit):
                return Stop.SETUP_ERROR, next(t for t in ours if t.state.status.has_ended)
            if len(given_up) >= limit:
                return Stop.SETUP_ERROR, given_up[0]
        # Slurm drops the runs of a start that has failed, though it may be queued again by now.
        starting = {s.id for s in trials.manifest.starts if trials.found.states[s.id].slurm_job}
        for trial in ours:
            is_cancelled = trial.state.status == Status.CANCELLED
            if is_cancelled and trial.run.start not in starting and not self._is_out_of_hours:
                return Stop.CANCELLED, trial
        return None

    def _launch(self, keys: Sequence[Key], hours_left: float) -> None:
        plans = list(map(self._plan, keys))
        starts = {start.id: start for plan in plans for start in plan.starts}
        runs = [plan.runs[0] for plan in plans]
        plan = replace(
            plans[0], runs=runs, starts=[*starts.values()], rejected=[], skip_oversized=False
        )
        for key in keys:
            say(f"{time.strftime('%H:%M:%S')} launching {self._name(key)}")
        self._launches.update(keys)
        self._awaited.update(keys)
        self._second_chances.difference_update(keys)
        launch_missing(plan, self._backend, self._lock, hours_left)

    def _wait(self, trials: Trials) -> None:
        """Wait until a run ends."""
        before, pause = len(trials.that(Outcome.UNDER_WAY)), pauses()
        while len(trials.that(Outcome.UNDER_WAY)) == before:
            cancel_stranded(self._folder, trials.manifest, trials.found)
            budget = Budget(self._job.tune, self._folder, trials)
            if budget.hours_left <= 0 and not self._is_out_of_hours:
                self._is_out_of_hours = True
                self._cancel(trials)
            time.sleep(next(pause))
            trials = self._read()
        if trials.found.batches and trials.that(Outcome.LOST):
            settle(self._folder)  # while Slurm still knows why

    def _cancel(self, trials: Trials) -> None:
        cancel_jobs(str(batch.job_id) for batch in reversed(trials.found.active))

    def _name(self, key: Key) -> str:
        again = f" (repeat {key.repeat})" if key.repeat else ""
        return self._option_name(key.option) + again

    def _say_outcome(self, trial: Trial) -> None:
        state, outcome = trial.state, self._result(trial) or trial.state.status
        say(f"{time.strftime('%H:%M:%S')} {outcome}: {self._name(trial.key)}")
        if state.record.cause:
            say(cause_and_log(state))
