"""Run a search: check it, launch its runs, and write its report and the winner's script."""

from megasweep.analysis.formats import count
from megasweep.analysis.report import write_report
from megasweep.analysis.runs.frames import load
from megasweep.analysis.summary.findings import examine
from megasweep.launchers.exporting.script import write_script
from megasweep.launching.launch import checked, locked
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.schedule import full_tokens
from megasweep.sweeps.store.folder import Manifest, SweepFolder
from megasweep.terminal import say
from megasweep.tuning.budget import in_words
from megasweep.tuning.loop import Ending
from megasweep.tuning.policy import Policy
from megasweep.tuning.screening import Screen
from megasweep.tuning.space import Space
from megasweep.tuning.summary import Summary, summary_of
from megasweep.tuning.trials import TrialReader
from megasweep.tuning.tuner import Tuner

_SCRIPT = "winner.sh"


def tune(space: Space) -> Summary:
    folder = SweepFolder(space.out)

    with checked(space.sample, is_search=True) as backend:
        screen = Screen(space, backend.validator)
        if not folder.exists():
            _require_one_run(space)
        if not (folder.exists() and TrialReader(space).read().by_key):
            screen.require_one()
        with locked(backend) as lock:
            _announce(space)
            ending = Tuner(space, backend, lock, screen).run()
            _record_the_job(space, folder)
            files = {"report": report_of(folder), "script": _script(space, ending)}
            summary = summary_of(space, ending) | files
    rejected = [
        {"name": space.options[option].name, "reasons": point.reasons}
        for option, point in screen.refused.items()
    ]
    if screen.has_validated:
        say(f"Megatron validated each layout first, and refused {len(rejected) or 'none'}.")
    return summary | {"validated": screen.has_validated, "rejected": rejected}


def _require_one_run(space: Space) -> None:
    hours = space.job.tune.max_gpu_hours
    if hours and not Policy(space, TrialReader(space).read()).next_runs(1):
        raise UsageError(
            f"tune.max_gpu_hours={hours:g} is less than the first run is predicted to cost. "
            "Raise it, or lower tune.steps."
        )


def _announce(space: Space) -> None:
    job, limits = space.job, space.job.tune
    say(
        f"Searching {count(len(space.options), 'layout')} of {job.model.name} at gpus="
        f"{job.gpus[0]} on {job.hardware.name}, in {space.out}\n"
        f"Each run takes {limits.steps} steps. The budget is {in_words(limits)}."
    )
    if space.cuts:
        say(f"To keep the search small it takes {' '.join(space.cuts)}. KEY=auto undoes each.")
    for warning in dict.fromkeys(text for run in space.sample.runs for text in run.warnings):
        say(f"Warning: {warning}")


def _record_the_job(space: Space, folder: SweepFolder) -> None:
    """Earlier runs may have been timed for another length or price, which changes no id."""
    if folder.exists():
        job = {
            "job_tokens": full_tokens(space.job),
            "gpu_hour_price": space.job.hardware.gpu_hour_price,
        }
        runs = [trial.run.updated(**job) for trial in TrialReader(space).read()]
        folder.add(Manifest(runs=runs, starts=[], rejected=[]))


def report_of(folder: SweepFolder) -> str | None:
    if not folder.exists():
        return None
    write_report(examine(load(folder.root)), folder.report_path, folder.root.name)
    return str(folder.report_path)


def _script(space: Space, ending: Ending[Policy]) -> str | None:
    path = space.out / _SCRIPT
    if not (winner := ending.policy.standings.winner):
        return None
    full = space.full_plan(winner.option)
    write_script(
        path, SweepFolder(full.out), full.runs[0], next(iter(full.starts), None), full.launcher
    )
    return str(path)
