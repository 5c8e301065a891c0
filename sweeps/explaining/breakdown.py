"""Where a planned run's memory and time are predicted to go, for `explain` and the report."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from megasweep.sweeps.explaining.sections import Section, Table
from megasweep.sweeps.prediction.predicted import not_modelled_note
from megasweep.sweeps.prediction.predictor import GIB, Predictor
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.spec.budget import LONG_DAYS
from megasweep.sweeps.spec.hardware import hardware_defaults
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.spec.settings import Hardware

_MOST_STAGES = 8
_FITS = {"yes": "It fits", "borderline": "It is borderline", "no": "It does not fit"}
_PARTS = {
    "compute": "compute, forward and backward",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer step",
    **{axis: f"{axis} communication" for axis in ("tp", "cp", "ep", "pp", "dp")},
}


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    pred_peak_mem_gb: float
    pred_fits: str | None
    pred_step_time_s: float | None
    pred_gpu_hours: float | None
    pred_days: float | None  # these three are of the full job
    pred_job_gpu_hours: float | None
    pred_cost: float | None
    usable_memory_gb: float | None
    memory_gb_by_stage: list[dict[str, float]]  # of one rank: each part, and the total
    step_parts_s: dict[str, float] | None
    not_modelled: list[str]


def breakdown_of(run: Run) -> Breakdown | None:
    """Return None for a run that was planned without predictions."""
    if run.pred_peak_mem_gb is None:
        return None
    # A folder keeps no hardware file, but memory depends on only one of the file's constants.
    own: dict[str, Any] = {
        "name": run.hardware,
        "device": "cpu",
        "activation_factor": run.activation_factor,
    }
    training = Training.of_run(run)
    stages = Predictor(training, Hardware(**hardware_defaults() | own)).memory_by_stage(run.layout)
    return Breakdown(
        pred_peak_mem_gb=run.pred_peak_mem_gb,
        pred_fits=run.pred_fits,
        pred_step_time_s=run.pred_step_time_s,
        pred_gpu_hours=run.pred_gpu_hours,
        pred_days=run.pred_days,
        pred_job_gpu_hours=run.pred_job_gpu_hours,
        pred_cost=run.pred_cost,
        usable_memory_gb=run.usable_memory_gb,
        memory_gb_by_stage=[
            {part: getattr(stage, part) / GIB for part in (*stage._fields[1:], "total")}
            for stage in stages
        ],
        step_parts_s=run.pred_step_parts_s,
        not_modelled=list(training.not_modelled),
    )


def predicted_sections(breakdown: Breakdown | None) -> list[Section]:
    if breakdown is None:
        return [Section("Predictions", ["This run was planned without any."])]
    return [
        Section("Predicted memory on one rank of each stage, in GiB", _memory(breakdown)),
        Section("Predicted step time", _time(breakdown)),
    ]


def _memory(breakdown: Breakdown) -> list[str | Table]:
    stages = breakdown.memory_gb_by_stage
    rows = _abridged([[f"{gib:,.2f}" for gib in stage.values()] for stage in stages])
    peak = f"The predicted peak is {breakdown.pred_peak_mem_gb:,.2f} GiB."
    if breakdown.pred_fits:
        usable = f"{breakdown.usable_memory_gb:,.2f} GiB can be allocated"
        peak += f" {_FITS[breakdown.pred_fits]}: {usable}."
    else:
        peak += " Whether that fits is not known without hardware.memory_gb."
    caveats = [not_modelled_note(breakdown.not_modelled)] if breakdown.not_modelled else []
    return [Table(["stage", *(f">{part}" for part in stages[0])], rows), peak, *caveats]


def _abridged(stages: list[list[str]]) -> list[list[str]]:
    """Number the stages, and cut a long pipeline down to its two ends and its fullest stage."""
    last = len(stages) - 1
    fullest = max(range(len(stages)), key=lambda n: float(stages[n][-1].replace(",", "")))
    shown = range(len(stages)) if len(stages) <= _MOST_STAGES else (0, 1, fullest, last - 1, last)
    rows = []
    for is_shown, numbers in groupby(range(len(stages)), shown.__contains__):
        gap = [["...", *[""] * len(stages[0])]]
        rows += [[str(n), *stages[n]] for n in numbers] if is_shown else gap
    return rows


def _time(breakdown: Breakdown) -> list[str | Table]:
    parts, total = breakdown.step_parts_s, breakdown.pred_step_time_s
    if not (parts and total):
        return ["None: it needs a GPU whose hardware file has peak_tflops and its bandwidths."]
    named = {_PARTS.get(part, part): seconds for part, seconds in parts.items() if seconds}
    rows = [
        [name, f"{1000 * seconds:,.1f}", f"{seconds / total:.0%}"]
        for name, seconds in (named | {"total": total}).items()
    ]
    return [
        Table(["part", ">ms", ">share"], rows),
        "Communication counts only where computing does not hide it.",
        *_full_job(breakdown),
    ]


def _full_job(breakdown: Breakdown) -> list[str]:
    days, hours, cost = breakdown.pred_days, breakdown.pred_job_gpu_hours, breakdown.pred_cost
    if not days or days < LONG_DAYS:
        return []
    priced = "" if cost is None else f", and cost {cost:,.0f}"
    return [f"The full job's steps would take {days:,.2f} days and {hours:,.0f} GPU-hours{priced}."]
