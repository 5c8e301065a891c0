"""The points that a search has drawn and their runs, read from the sweep folder."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.comparing.groups import compared_runs
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.frames import load
from megasweep.analysis.study.scores import Measure, fair_measure, final_loss
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import read_json, write_json
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.planning.skipping import SWITCH, shortfall
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.attempts import TRAINED, Attempt, Status
from megasweep.sweeps.store.folder import Manifest
from megasweep.sweeps.store.states import Survey, survey
from megasweep.tuning.loss.dimensions import Choice, Values
from megasweep.tuning.loss.space import LossSpace, training_of
from megasweep.tuning.trials import Key, Outcome, Trial, Trials

_FILE, _FORMAT_VERSION = "search.json", 1
_STOPS = {
    Status.PRUNED: Outcome.PRUNED,
    Status.DIVERGED: Outcome.DIVERGED,
    Status.NAN: Outcome.DIVERGED,
}


@dataclass(frozen=True, kw_only=True)
class LossTrial(Trial):
    """Its `measured` is also set if it was pruned."""

    loss: float | None

    @property
    def outcome(self) -> Outcome:
        status, usual = self.state.status, super().outcome
        if usual == Outcome.UNDER_WAY:
            return usual
        if status == Status.COMPLETED:
            return Outcome.FINISHED if self.loss else Outcome.FAILED
        return _STOPS.get(status, usual)


@dataclass(frozen=True, kw_only=True)
class LossTrials(Trials):
    of_candidate: dict[int, list[LossTrial]]  # with the first seed first
    measure: Measure


@dataclass(eq=False)
class Candidate:
    values: Values
    task: int
    plans: dict[int, Plan]  # by repeat
    refusal: str | None = None  # why it cannot run


class Candidates:
    """The folder's search.json lists the values that were launched. The rest is in the runs."""

    def __init__(self, space: LossSpace) -> None:
        self._space, self._folder = space, space.folder
        self._saved: list[Values] = self._read_file()
        self._trainings: dict[Key, str] = {}
        self._measured: dict[str, ComparedRun] = {}
        self._read: set[Attempt | None] = set()
        self.all: list[Candidate] = []
        launched = set(map(training_of, self._manifest().runs))
        for values in filter(self._is_of_this_space, self._saved):
            drawn = self.new({key: values[key] for key in space.by_key})
            # Otherwise it was drawn for another job, or never launched.
            if (training := self.training(drawn)) in launched:
                launched.remove(training)
                drawn.refusal = None
                self.all.append(drawn)

    def _read_file(self) -> list[Values]:
        file = self._folder.root / _FILE
        if not file.exists():
            return []
        try:
            content: Any = read_json(file)
            if content["format_version"] > _FORMAT_VERSION:
                raise UsageError(f"{file} is from a later megasweep. Upgrade this one.")
            return [dict(values) for values in content["candidates"]]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{file} is damaged ({error}). Move it away, and the search begins again beside "
                "the runs that are there."
            ) from None

    def _is_of_this_space(self, values: Values) -> bool:
        """An interval may have been moved since, and what lies outside is still a result."""
        by_key = self._space.by_key
        return values.keys() == by_key.keys() and all(
            one.holds(values[key]) if isinstance(one, Choice) else not isinstance(values[key], str)
            for key, one in by_key.items()
        )

    def _manifest(self) -> Manifest:
        folder = self._folder
        return folder.read() if folder.exists() else Manifest(runs=[], starts=[], rejected=[])

    def new(self, values: Values) -> Candidate:
        """Plan a point, without adding it to `all`."""
        task = self._space.task_of(values)
        try:
            plan = self._space.plan(values)
        except UsageError as error:  # values that are sound one by one may clash
            return Candidate(values, task, {}, str(error))
        refusal = None
        if not plan.runs:
            reasons = (reason for point in plan.rejected for reason in point.reasons)
            refusal = next(reasons, "filter= leaves it no layout")
        elif plan.skip_oversized and plan.runs[0].pred_fits == "no":
            refusal = f"{shortfall(plan.runs[0])}; {SWITCH} runs it anyway"
        return Candidate(values, task, {0: plan} if plan.runs else {}, refusal)

    @staticmethod
    def training(candidate: Candidate) -> str:
        return training_of(candidate.plans[0].runs[0]) if candidate.plans else ""

    def plan(self, key: Key) -> Plan:
        candidate = self.all[key.option]
        if key.repeat not in candidate.plans:
            candidate.plans[key.repeat] = self._space.plan(candidate.values, key.repeat)
        return candidate.plans[key.repeat]

    def has_smaller_layout(self, trial: Trial, trials: Trials) -> bool:
        """Plan a run again that ran out of memory. The planner then avoids what overflowed."""
        candidate = self.all[trial.key.option]
        with suppress(UsageError):
            candidate.plans[trial.key.repeat] = self._space.plan(candidate.values, trial.key.repeat)
        return self.plan(trial.key).runs[0].id not in trials.found.states

    def save(self, keys: Iterable[Key]) -> None:
        """Call this before the launch, so that no run is ever without its entry."""
        values = (self.all[key.option].values for key in keys if not key.repeat)
        self._saved += [one for one in values if one not in self._saved]
        content = {"format_version": _FORMAT_VERSION, "candidates": self._saved}
        write_json(self._folder.root / _FILE, content)

    def read(self) -> LossTrials:
        manifest = self._manifest()
        found = survey(self._folder, manifest)
        runs = self._runs(manifest, found)
        states = {key: found.states[run.id] for key, run in runs.items()}
        ended = {
            key: state.attempt
            for key, state in states.items()
            if state.status in (Status.COMPLETED, Status.PRUNED)
        }
        if not self._read.issuperset(ended.values()):
            self._measured = {run.run_id: run for run in compared_runs(load(self._folder.root))}
            self._read.update(ended.values())
        measured = {key: self._measured[runs[key].id] for key in ended}
        finished = [key for key, run in measured.items() if run.completed]
        by_task = grouped(finished, lambda key: self.all[key.option].task).values()
        measures = {fair_measure([measured[key] for key in keys]) for keys in by_task}
        measure = Measure.VALIDATION if measures == {Measure.VALIDATION} else Measure.TRAINING
        trials = [
            LossTrial(
                key=key,
                run=run,
                state=states[key],
                measured=measured.get(key),
                loss=final_loss(measured[key], measure) if key in finished else None,
            )
            for key, run in runs.items()
        ]
        return LossTrials(
            by_key={trial.key: trial for trial in trials},
            manifest=manifest,
            found=found,
            of_candidate=grouped(trials, lambda trial: trial.key.option),
            measure=measure,
        )

    def _runs(self, manifest: Manifest, found: Survey) -> dict[Key, Run]:
        """Of one training's layouts, take the one that has an answer, or else the latest."""
        answered_last = sorted(manifest.runs, key=lambda r: found.states[r.id].status in TRAINED)
        by_training = {training_of(run): run for run in answered_last}
        runs = {}
        for option in (n for n, candidate in enumerate(self.all) if candidate.plans):
            for key in (Key(option, n) for n in range(self._space.job.tune.seeds(1))):
                if key not in self._trainings:
                    self._trainings[key] = training_of(self.plan(key).runs[0])
                if run := by_training.get(self._trainings[key]):
                    runs[key] = run
                elif not key.repeat:
                    break
        return runs
