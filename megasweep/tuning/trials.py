"""A search's short runs and their ranking, read from the sweep folder, its only state."""

import math
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.comparing.groups import compared_runs
from megasweep.analysis.comparing.seeds import Noise
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.frames import load
from megasweep.analysis.runs.gpus import usual_gpu
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.attempts import Record, Status, did_not_fit
from megasweep.sweeps.store.folder import Manifest, State, SweepFolder
from megasweep.sweeps.store.states import Survey, start_failure, survey
from megasweep.tuning.space import Space

_WITHIN_REACH = 0.1  # a layout that is slower by more than this share is no finalist
_CRASHES = (Status.FAILED, Status.BAD_ARGS, Status.NAN, Status.DIVERGED)
_WITHOUT_START = start_failure(Record(status=Status.FAILED, cause=""))


class Outcome(StrEnum):
    UNDER_WAY = "under_way"
    TIMED = "timed"
    # These three are the answers in a search for loss.
    FINISHED = "finished"
    PRUNED = "pruned"
    DIVERGED = "diverged"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    # These two say nothing about the layout.
    LOST = "lost"  # to a time limit, a node, the host's memory or a signal
    OTHER_GPU = "other_gpu"  # it ran on another GPU than the search's other runs


class Key(NamedTuple):
    option: int  # the layout, or in a search for loss the candidate
    repeat: int


@dataclass(frozen=True, kw_only=True)
class Trial:
    key: Key
    run: Run
    state: State
    measured: ComparedRun | None  # if it has completed
    other_gpu: str | None = None  # its GPU, if that is not the search's usual one

    @property
    def seconds(self) -> float | None:
        step_ms = self.measured and self.measured.step_ms
        return step_ms.value / 1000 if step_ms and not self.other_gpu else None

    @property
    def lacks_start(self) -> bool:
        return (self.state.record.cause or "").startswith(_WITHOUT_START)

    @property
    def never_stepped(self) -> bool:
        """Whether it crashed before its first step, as every run does under a bad set-up."""
        return self.outcome == Outcome.FAILED and self.state.record.last_iteration is None

    @property
    def outcome(self) -> Outcome:
        status = self.state.status
        if _is_under_way(self.state):
            return Outcome.UNDER_WAY
        overflowed = did_not_fit(status, self.state.record.cause)
        if self.other_gpu and (status == Status.COMPLETED or overflowed):
            return Outcome.OTHER_GPU
        if status == Status.COMPLETED:
            return Outcome.TIMED if self.seconds else Outcome.FAILED
        if self.lacks_start:
            return Outcome.LOST
        if overflowed:
            return Outcome.OUT_OF_MEMORY
        # A repeat that crashes before its first step cannot blame its layout, which ran before.
        is_its_own = self.key.repeat == 0 or self.state.record.last_iteration is not None
        return Outcome.FAILED if status in _CRASHES and is_its_own else Outcome.LOST


def _is_under_way(state: State) -> bool:
    """A local run on another host counts as lost, or its command would hold the folder's lock."""
    supervisor = state.record.supervisor
    is_here = supervisor is not None and supervisor.host == socket.gethostname()
    return state.slurm_job is not None or (state.status == Status.RUNNING and is_here)


@dataclass(frozen=True, kw_only=True)
class Trials:
    by_key: dict[Key, Trial]  # in the order of launch
    manifest: Manifest  # with the runs of other searches in the folder
    found: Survey

    def __iter__(self) -> Iterator[Trial]:
        return iter(self.by_key.values())

    def that(self, outcome: Outcome) -> list[Trial]:
        return [trial for trial in self if trial.outcome == outcome]

    @property
    def have_trained(self) -> bool:
        """Whether some run has shown that the set-up works."""
        answers = (Outcome.TIMED, Outcome.FINISHED, Outcome.PRUNED, Outcome.DIVERGED)
        return any(trial.outcome in answers for trial in self)

    @cached_property
    def timed(self) -> dict[int, list[Trial]]:
        """The timed trials by option, without options that ran out of memory or failed once."""
        bad = (Outcome.OUT_OF_MEMORY, Outcome.FAILED)
        unsound = {trial.key.option for trial in self if trial.outcome in bad}
        sound = (trial for trial in self.that(Outcome.TIMED) if trial.key.option not in unsound)
        return grouped(sound, lambda trial: trial.key.option)


class TrialReader:
    def __init__(self, space: Space) -> None:
        self._space, self._folder = space, SweepFolder(space.out)
        self._by_layout = grouped(range(len(space.options)), lambda n: space.options[n].layout)
        self._keys: dict[str, Key | None] = {}
        self._measured: dict[str, ComparedRun] = {}

    def read(self) -> Trials:
        folder = self._folder
        manifest = folder.read() if folder.exists() else Manifest(runs=[], starts=[], rejected=[])
        found = survey(folder, manifest)
        ours = {key: run for run in manifest.runs if (key := self._key(run))}
        completed = {r.id for r in ours.values() if found.states[r.id].status == Status.COMPLETED}
        if not completed <= self._measured.keys():
            runs = compared_runs(load(folder.root))
            self._measured = {run.run_id: run for run in runs if run.completed}
        gpus = {run.id: found.states[run.id].record.versions.get("gpu") for run in ours.values()}
        usual = usual_gpu(self._space.job.hardware.name, gpus.values())
        trials = {
            key: Trial(
                key=key,
                run=run,
                state=found.states[run.id],
                measured=self._measured.get(run.id) if run.id in completed else None,
                other_gpu=None if gpus[run.id] == usual else gpus[run.id],
            )
            for key, run in ours.items()
        }
        return Trials(by_key=trials, manifest=manifest, found=found)

    def _key(self, run: Run) -> Key | None:
        """Return the option and repeat of a run, or None if this search would not launch it."""
        if run.id not in self._keys:
            repeat = run.settings["train.seed"] - self._space.job.train.seed
            alike = self._by_layout.get(run.layout, []) if repeat >= 0 else []
            keys = (Key(option, repeat) for option in alike)
            self._keys[run.id] = next(
                (key for key in keys if self._space.short_plan(*key).runs[0].id == run.id), None
            )
        return self._keys[run.id]


@dataclass(frozen=True, eq=False)
class Entrant:
    """An option with its timed runs, one for each seed."""

    option: int
    trials: list[Trial]

    @property
    def runs(self) -> list[ComparedRun]:
        return [trial.measured for trial in self.trials if trial.measured]

    @property
    def times(self) -> list[float]:
        return [trial.seconds for trial in self.trials if trial.seconds]

    @property
    def seconds(self) -> float:
        """The geometric mean of its runs' median steps."""
        return math.exp(np.log(self.times).mean())


class Standings:
    """Which measured option is fastest, which tie with it, and which are run again."""

    def __init__(self, timed: dict[int, list[Trial]]) -> None:
        entrants = (Entrant(option, trials) for option, trials in timed.items())
        self.entrants = sorted(entrants, key=lambda entrant: entrant.seconds)
        self._noise = Noise.pooled(entrant.times for entrant in self.entrants)

    @property
    def winner(self) -> Entrant | None:
        return next(iter(self.entrants), None)

    @property
    def spread(self) -> float | None:
        """The standard deviation between runs of one option, as a share, pooled over them all."""
        return self._noise.share if self._noise else None

    @property
    def ties(self) -> list[Entrant]:
        return [entrant for entrant in self.entrants[1:] if self._is_tied(entrant)]

    def _is_tied(self, entrant: Entrant) -> bool:
        winner = self.entrants[0]
        if self._noise is None:  # without repeats there are only the intervals of single runs
            ours, theirs = entrant.runs[0].step_ms, winner.runs[0].step_ms
            return bool(ours and theirs and ours.overlaps(theirs))
        ratio = entrant.seconds / winner.seconds
        return self._noise.explains(ratio, len(entrant.times), len(winner.times))

    def finalists(self, most: int) -> list[Entrant]:
        return [
            entrant
            for entrant in self.entrants[:most]
            if entrant.seconds <= self.entrants[0].seconds * (1 + _WITHIN_REACH)
            or self._is_tied(entrant)
        ]

    def judged(self, most: int) -> list[Entrant]:
        """Return the simplest entrant as the reference, then the finalists or the runner-up."""
        if not self.entrants:
            return []
        reference = min(self.entrants, key=lambda e: (e.runs[0].simplicity, e.option))
        others = [entrant for entrant in self.finalists(most) if entrant is not reference]
        return [reference, *(others or self.entrants[1:2])]
