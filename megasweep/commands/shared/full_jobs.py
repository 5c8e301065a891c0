"""The days and the cost of the full job, as `plan` prints them."""

from collections.abc import Sequence

from megasweep.analysis.formats import abbreviated, count, significant
from megasweep.sweeps.planning.long_jobs import FullJob, full_jobs, has_full_job, totals_of
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.spec.records import Run
from megasweep.terminal import print_table, say

_MOST_JOBS = 6


def job_columns(runs: Sequence[Run]) -> dict[str, Sequence[object]]:
    """Return the columns for the table of runs. Short runs get only their GPU-hours."""
    if not any(map(has_full_job, runs)):
        return {">GPU-hours": [significant(run.pred_gpu_hours) for run in runs]}
    return {
        ">days": [significant(run.pred_days) for run in runs],
        ">GPU-hours": [significant(run.pred_job_gpu_hours) for run in runs],
        ">cost": [significant(run.pred_cost) for run in runs],
    }


def say_totals(planned: Plan) -> None:
    if any(run.job_tokens and run.pred_days for run in planned.runs):
        say("Its days, GPU-hours and cost are for job_tokens, and not for these short runs.")
    if (totals := totals_of(planned.launched))["runs"]:
        cost = significant(totals["pred_cost"])
        say(
            f"The training steps of {count(totals['runs'], 'run')} are predicted to take "
            f"{significant(totals['pred_gpu_hours'])} GPU-hours"
            + f" and to cost {cost}" * bool(cost)
            + ", without start-up and evaluation."
        )


def print_fastest(planned: Plan) -> None:
    """Print each job's best layout for each GPU count, where the sweep offered a choice."""
    jobs = full_jobs(planned.runs, planned.points)
    if all(s.layouts == "one" for s, _ in planned.points.values()):
        return
    for job in jobs[:_MOST_JOBS]:
        say(
            f"\n{abbreviated(job.tokens, trimmed=True)} tokens of {job.model} on {job.hardware}, "
            f"in steps of {job.global_batch_size:,} x {job.seq_length:,}, as predicted for the "
            "fastest layout that fits:"
        )
        _print_job(job, planned)
    if len(jobs) > _MOST_JOBS:
        say(f"And {count(len(jobs) - _MOST_JOBS, 'more job')}, which --json lists.")
    if jobs:
        say("")


def _print_job(job: FullJob, planned: Plan) -> None:
    rows = {run.gpus: _cells(run) for run in job.fastest}
    if not planned.filtered:  # or else the filter may be why a count has no run
        for point in planned.rejected:
            if (point.model, point.hardware) == (job.model, job.hardware):
                rows.setdefault(point.gpus, [point.gpus, *[""] * 4, "no layout is valid"])
    has_cost = any(run.pred_cost is not None for run in job.fastest)
    table = [[">gpus", ">days", "likely range", ">GPU-hours", ">cost", "run"]]
    table += [list(map(str, rows[gpus])) for gpus in sorted(rows)]
    titles, *cells = (row if has_cost else [*row[:4], *row[5:]] for row in table)
    print_table(titles, cells)


def _cells(run: Run) -> list[object]:
    if run.pred_fits == "no":
        return [run.gpus, *[""] * 4, "nothing fits"]
    scale = (run.pred_days or 0) / (run.pred_step_time_s or 1)
    low, high = (
        scale * (end or 0) for end in (run.pred_step_time_s_low, run.pred_step_time_s_high)
    )
    return [
        run.gpus,
        significant(run.pred_days),
        f"{significant(low)} to {significant(high)}",
        significant(run.pred_job_gpu_hours),
        significant(run.pred_cost),
        run.name + " (its memory is borderline)" * (run.pred_fits == "borderline"),
    ]
