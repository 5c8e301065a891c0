"""The search for loss, as the loop sees it."""

from collections.abc import Sequence

from megasweep.launchers.local.devices import gpus_for
from megasweep.launching.backends import Backend
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.store.folder import Manifest
from megasweep.terminal import say_once
from megasweep.tuning.loop import Loop
from megasweep.tuning.loss.candidates import Candidates, LossTrial, LossTrials
from megasweep.tuning.loss.policy import LossPolicy
from megasweep.tuning.loss.space import LossSpace
from megasweep.tuning.trials import Key, Outcome, Trial, Trials


class LossTuner(Loop[LossPolicy]):
    def __init__(self, space: LossSpace, backend: Backend, lock: int) -> None:
        self._space, self._say_once = space, say_once()
        self.candidates = Candidates(space)
        super().__init__(space.job, space.folder, backend, lock, _at_once(space))
        # As in `run`, a command that does not prune continues what was pruned.
        pruned = [] if space.job.launcher.prune else self._trials().that(Outcome.PRUNED)
        self._to_continue = [trial.key for trial in pruned]

    def _trials(self) -> LossTrials:
        return self.candidates.read()

    def _policy(self, trials: Trials, again: list[Key]) -> LossPolicy:
        assert isinstance(trials, LossTrials)
        again += [key for key in self._to_continue if not self._launches[key]]
        again += [
            trial.key
            for trial in trials.that(Outcome.OUT_OF_MEMORY)
            if self.candidates.has_smaller_layout(trial, trials)
        ]
        return LossPolicy(self._space, self.candidates, trials, again)

    def _pass_screen(self, keys: Sequence[Key], policy: LossPolicy, trials: Trials) -> bool:
        plans = {key.option: self._plan(key) for key in keys if not key.repeat}
        for text in (text for plan in plans.values() for text in plan.runs[0].warnings):
            self._say_once(f"Warning: {text}")
        if not (self._job.validate and plans):
            return True
        runs = [plan.runs[0] for plan in plans.values()]
        starts = {start.id: start for plan in plans.values() for start in plan.starts}
        validation = self._backend.validator.validate(self._space.sample, runs, starts.values())
        for why in (*validation.unchecked, *validation.left_out):
            self._say_once(f"Megatron did not validate some runs in full: {why.rstrip('.')}.")
        for option, plan in plans.items():
            if not (after := plan.after(validation)).runs:
                self.candidates.all[option].refusal = reason = after.rejected[-1].reasons[0]
                self._say_once(f"A point is left out. {reason}")
                if self._folder.exists():
                    self._folder.add(Manifest(runs=[], starts=[], rejected=after.rejected[-1:]))
        return not validation.refused

    def _launch(self, keys: Sequence[Key], hours_left: float) -> None:
        self.candidates.save(keys)
        super()._launch(keys, hours_left)

    def _plan(self, key: Key) -> Plan:
        return self.candidates.plan(key)

    def _option_name(self, option: int) -> str:
        return self._space.label(self.candidates.all[option].values)

    def _result(self, trial: Trial) -> str | None:
        return f"loss {trial.loss:.4f}" if isinstance(trial, LossTrial) and trial.loss else None


def _at_once(space: LossSpace) -> int:
    """On one machine, a run that would wait for its turn is better drawn when that comes."""
    most, runs = space.job.tune.parallel, space.sample.runs
    if space.job.launcher.name == "slurm":
        return most
    return min(most, max(len(gpus_for(runs, space.sample)) // max(r.gpus for r in runs), 1))
