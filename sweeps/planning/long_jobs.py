"""What a plan says about long jobs: the fastest layout for each GPU count, and time limits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megasweep.sweeps.prediction.predicted import FITS_ORDER
from megasweep.sweeps.spec.budget import LONG_DAYS, has_budget
from megasweep.sweeps.spec.layout import Layout
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.schedule import full_tokens
from megasweep.sweeps.spec.settings import Launcher, Settings

Points = Mapping[str, tuple[Settings, Layout]]  # by run id


class FullJob(NamedTuple):
    model: str
    hardware: str
    global_batch_size: int
    seq_length: int
    tokens: int
    fastest: list[Run]  # for each GPU count, the fewest first

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"fastest": [r.id for r in self.fastest if r.pred_fits != "no"]}


def has_full_job(run: Run) -> bool:
    """Whether its days and cost are predicted, and were asked for or are worth saying."""
    if run.pred_days is None:
        return False
    is_asked = run.job_tokens or has_budget(run.settings)
    return bool(is_asked or run.pred_cost is not None or run.pred_days >= LONG_DAYS)


def fastest_first(runs: Sequence[Run], points: Points) -> list[Run]:
    """Order runs with a budget by their days. A ladder has no rivals, and keeps its order."""
    is_ladder = all(s.layouts == "one" for s, _ in points.values())
    by_days = all(run.job_tokens or has_budget(run.settings) for run in runs)

    def time(run: Run) -> float:
        return 0 if is_ladder else (run.pred_days if by_days else run.pred_step_time_s) or math.inf

    return sorted(runs, key=lambda run: (run.pred_fits == "no", time(run)))


def full_jobs(runs: Sequence[Run], points: Points) -> list[FullJob]:
    """Choose each job's runs. One that surely fits goes before a faster one that only may."""
    jobs: dict[object, FullJob] = {}
    for run in sorted(
        filter(has_full_job, runs), key=lambda r: (r.gpus, FITS_ORDER[r.pred_fits], r.pred_days)
    ):
        s, _ = points[run.id]
        facts = run.model, run.hardware, s.train.global_batch_size, s.model.seq_length
        job = FullJob(*facts, full_tokens(s), [])
        job = jobs.setdefault((s.model, *job[:-1]), job)
        if not job.fastest or job.fastest[-1].gpus < run.gpus:
            job.fastest.append(run)
    return list(jobs.values())


def totals_of(runs: Sequence[Run]) -> dict[str, Any]:
    """Add up the runs' own steps. A total is None if any of its parts is unknown."""
    timed = [(run.pred_gpu_hours, run.gpu_hour_price) for run in runs if run.pred_gpu_hours]
    costs = [hours * price for hours, price in timed if price is not None]
    return {
        "runs": len(timed),
        "pred_gpu_hours": sum(hours for hours, _ in timed) if timed else None,
        "pred_cost": sum(costs) if timed and len(costs) == len(timed) else None,
    }


def own_minutes(run: Run) -> float:
    """Return the predicted time of the run's own steps, or 0 if it is unknown."""
    return 60 * (run.pred_gpu_hours or 0) / run.gpus


def allowed_minutes(run: Run, launcher: Launcher) -> float | None:
    """Slurm requeues a run at its time limit, which helps only if it has checkpoints."""
    resumes = launcher.name == "slurm" and "--save-interval" in run.argv
    return launcher.timeout_min and launcher.timeout_min * (1 + resumes * launcher.max_requeues)


def long_job_warnings(runs: Sequence[Run], launcher: Launcher) -> Iterator[str]:
    late = [r for r in runs if (most := allowed_minutes(r, launcher)) and own_minutes(r) > most]
    if late:
        slurm = ", or resume with +megatron.args.save_interval=N and more launcher.max_requeues"
        yield (
            f"Warning, for {len(late)} of {len(runs)} runs: launcher.timeout_min="
            f"{launcher.timeout_min:g} would end it early, since its steps are predicted to take "
            f"{'up to ' * (len(late) > 1)}{max(map(own_minutes, late)):,.0f} minutes; raise it"
            + slurm
            * (launcher.name == "slurm")
        )


def script_warning(minutes: float, launcher: Launcher) -> str | None:
    """An exported script has no supervisor to requeue it."""
    if launcher.name != "slurm" or minutes <= (launcher.timeout_min or minutes):
        return None
    return (
        f"the script asks Slurm for {launcher.timeout_min:g} minutes, and its steps would take "
        f"{minutes:,.0f}; give sbatch a longer --time, or save checkpoints and submit it again"
    )
