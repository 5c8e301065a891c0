"""Run a search for loss: check it, launch its runs, and write its report."""

from megasweep.launching.launch import checked, locked
from megasweep.sweeps.errors import UsageError
from megasweep.terminal import say
from megasweep.tuning.budget import Stop, in_words
from megasweep.tuning.loss.candidates import Candidates
from megasweep.tuning.loss.policy import LossPolicy
from megasweep.tuning.loss.sampling import require_optuna
from megasweep.tuning.loss.space import LossSpace
from megasweep.tuning.loss.summary import summary_of
from megasweep.tuning.loss.tuner import LossTuner
from megasweep.tuning.session import report_of
from megasweep.tuning.summary import Summary


def tune(space: LossSpace) -> Summary:
    require_optuna()
    with checked(space.sample, is_search=True) as backend:
        if not space.folder.exists():
            _require_one_run(space)
        with locked(backend) as lock:
            _announce(space)
            tuner = LossTuner(space, backend, lock)
            summary = summary_of(space, tuner.candidates, tuner.run())
            return summary | {"report": report_of(space.folder)}


def _require_one_run(space: LossSpace) -> None:
    candidates = Candidates(space)
    policy = LossPolicy(space, candidates, candidates.read())
    if policy.next_runs(1):
        return
    if policy.stop() == Stop.EXHAUSTED:
        raise UsageError(f"No point of the search can run: {candidates.all[0].refusal}")
    raise UsageError(
        f"tune.max_gpu_hours={space.job.tune.max_gpu_hours:g} is less than the first run is "
        "predicted to cost. Raise it, or lower train.tokens."
    )


def _announce(space: LossSpace) -> None:
    job, keys = space.job, ", ".join(one.key for one in space.dimensions)
    say(f"Searching {keys} for the lowest loss on {job.hardware.name}, in {space.folder.root}")
    if apart := " and ".join(one.key for one in space.task_dimensions):
        say(f"Losses do not compare across {apart}, so {len(space.tasks)} searches take turns.")
    say(f"The budget is {in_words(job.tune)}.")
    if job.data.path is None and "--mock-data" in space.sample.runs[0].argv:
        say("Warning: these runs train on mock data, whose loss says nothing. Give data.path.")
    for warning in space.grid.warnings():
        say(f"Warning: {warning}")
