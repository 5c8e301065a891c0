"""The result of a search as plain data, which is its JSON. docs/tuning.md has the fields."""

import statistics
from typing import Any

from megasweep.analysis.comparing.tolerances import Tolerances
from megasweep.analysis.runs.gpus import is_other_gpu
from megasweep.analysis.verdicts import outputs
from megasweep.analysis.verdicts.check import check_runs
from megasweep.analysis.verdicts.records import Verdict
from megasweep.sweeps.planning.long_jobs import script_warning
from megasweep.sweeps.prediction.predictor import Predictor, capacity_gib
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.spec.budget import JobCost
from megasweep.sweeps.spec.schedule import full_steps, full_tokens, job_steps
from megasweep.tuning.budget import Stop
from megasweep.tuning.loop import Ending
from megasweep.tuning.policy import Policy
from megasweep.tuning.space import Option, Space
from megasweep.tuning.trials import Entrant, Trial

Summary = dict[str, Any]

_MIB_IN_GIB = 1024


def summary_of(space: Space, ending: Ending[Policy]) -> Summary:
    standings = ending.policy.standings
    winner, hardware = standings.winner, space.job.hardware
    gpus = (run.gpu for entrant in standings.entrants for run in entrant.runs)
    return {
        "out": str(space.out),
        "hardware": hardware.name,
        "device": hardware.device,
        "stand_in_kernels": any(trial.run.uses_stand_in_kernels for trial in ending.trials),
        "other_gpu": next((gpu for gpu in gpus if is_other_gpu(hardware.name, gpu)), None),
        "narrowed": space.cuts,
        "job_tokens": full_tokens(space.job),
        "script_warning": winner and _script_warning(space, winner),
        "winner": winner and _entrant(space, winner),
        "ties": [_entrant(space, entrant) for entrant in standings.ties],
        "ranking": [_entrant(space, entrant) for entrant in standings.entrants],
        "run_spread": standings.spread,
        "memory": winner and _memory(space.options[winner.option], winner),
        "stop": _stop(ending),
        "cost": _cost(space, ending),
        "parity": winner and _parity(space, standings.judged(space.job.tune.finalists)),
        "runs": [_trial(space, trial) for trial in ending.trials],
    }


def exit_code(summary: Summary) -> int:
    if not summary["winner"] or summary["stop"]["reason"] in (Stop.SETUP_ERROR, Stop.CANCELLED):
        return 1
    return Verdict(summary["parity"]["verdict"]).exit_code


def _entrant(space: Space, entrant: Entrant) -> Summary:
    option, run = space.options[entrant.option], entrant.trials[0].run
    return {
        "name": option.name,
        "overrides": space.overrides(entrant.option),
        **option.layout._asdict(),
        **{key: getattr(run, key) for key in ("dtype", "fp8", "impl")},
        "stand_in_kernels": run.uses_stand_in_kernels,
        "step_ms": 1000 * entrant.seconds,
        "step_ms_of_runs": [1000 * seconds for seconds in entrant.times],
        **{f"job_{name}": value for name, value in _full_job(option, entrant)._asdict().items()},
        "run_ids": [trial.run.id for trial in entrant.trials],
    }


def _full_job(option: Option, entrant: Entrant) -> JobCost:
    s = option.settings
    return JobCost.of(entrant.seconds * job_steps(s), option.layout.gpus, s.hardware.gpu_hour_price)


def _script_warning(space: Space, winner: Entrant) -> str | None:
    return script_warning(winner.seconds * full_steps(space.job) / 60, space.job.launcher)


def _trial(space: Space, trial: Trial) -> Summary:
    return {
        "id": trial.run.id,
        "name": space.options[trial.key.option].name,
        "repeat": trial.key.repeat,
        "status": trial.state.status,
        "outcome": trial.outcome,
        "step_ms": trial.seconds and 1000 * trial.seconds,
        "gpu": trial.state.record.versions.get("gpu"),
        "cause": trial.state.record.cause,
        "log": trial.state.log and str(trial.state.log),
    }


def _memory(option: Option, winner: Entrant) -> Summary:
    """Prefer the measured peak, unless it was read before the optimizer's state existed."""
    settings = option.settings
    predictor = Predictor(Training.of_settings(settings), settings.hardware)
    peak, source = predictor.predict(option.layout).peak_gib, "predicted"
    peaks = {run: run.peak_memory_mb for run in winner.runs if run.peak_memory_mb}
    if peaks and not settings.hardware.is_cpu:
        logged = max(peaks.values()) / _MIB_IN_GIB
        if logged >= peak or not all(run.peak_memory_is_early for run in peaks):
            peak, source = logged, "measured"
    capacity = capacity_gib(settings.hardware)
    return {
        "source": source,
        "peak_gib": peak,
        "capacity_gib": capacity or None,
        "headroom_gib": capacity - peak if capacity else None,
    }


def _stop(ending: Ending[Policy]) -> Summary:
    policy = ending.policy
    return stop_of(ending) | {
        "chance_of_better": policy.search.chance_of_better() if ending.trials.timed else None,
        "missing_repeats": policy.missing_repeats,
    }


def stop_of(ending: Ending[Any]) -> Summary:
    state = ending.culprit and ending.culprit.state
    return {
        "reason": ending.stop,
        "cause": state and f"{state.status}: {state.record.cause}",
        "log": state and state.log and str(state.log),
    }


def _cost(space: Space, ending: Ending[Policy]) -> Summary:
    budget, trials = ending.policy.budget, ending.trials
    firsts = [budget.hours_of(trial.run) for trial in trials if not trial.key.repeat]
    each = statistics.mean(firsts) if trials.timed and firsts else None
    return {
        "runs": budget.runs,
        "max_runs": space.job.tune.max_runs,
        "gpu_hours": budget.hours,
        "max_gpu_hours": space.job.tune.max_gpu_hours,
        "layouts_tried": len({trial.key.option for trial in trials}),
        "layouts": len(space.options),
        "full_grid_gpu_hours_predicted": each and each * len(space.options),
    }


def _parity(space: Space, judged: list[Entrant]) -> Summary:
    """Judge only the seeds that the reference has, since a run without a partner cannot pass."""
    reference = judged[0]
    seeds = {trial.key.repeat for trial in reference.trials}
    runs = [t.measured for e in judged for t in e.trials if t.measured and t.key.repeat in seeds]
    judgement = check_runs(runs, Tolerances(), reference.runs[0].run_id)
    content = outputs.as_json(judgement)
    names = {t.run.id: space.options[e.option].name for e in judged for t in e.trials}
    for check in content["checks"]:
        check["name"] = names[check["runs"][0]["id"]]
        check["reference"] = check["reference"] and space.options[reference.option].name
    return content | {
        "reference": space.options[reference.option].name,
        "shared_start": reference.trials[0].run.start is not None,
    }
