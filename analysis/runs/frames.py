"""Sweep folders and logs as DataFrames."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from megasweep.analysis.formats import count
from megasweep.analysis.logs.events import is_event_file
from megasweep.analysis.logs.job_files import joined
from megasweep.analysis.logs.outcomes import is_training
from megasweep.analysis.logs.parallel import read_all
from megasweep.analysis.notices import stand_in_notices
from megasweep.analysis.runs.baselines import read_baseline
from megasweep.analysis.runs.columns import RECORD_COLUMNS, RUN_COLUMNS, STEP_COLUMNS
from megasweep.analysis.runs.event_runs import event_runs
from megasweep.analysis.runs.full_job import checked_job, measure_job
from megasweep.analysis.runs.gpus import peak_of
from megasweep.analysis.runs.log_runs import names_for, runs_in
from megasweep.analysis.runs.measurements import LoadedRun, measure
from megasweep.analysis.runs.overview import Overview
from megasweep.analysis.runs.sources import Sources
from megasweep.analysis.runs.sweep_runs import SweepRuns
from megasweep.analysis.runs.timing import Mask, column
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.spec.records import Rejected, Run

_NO_TRAINING = "it has no arguments, step lines or failure of Megatron, NeMo or torchtitan"
_MOST_REASONS = 5
_SHOWN = (
    *("status", "final_loss", "val_loss", "step_ms_median"),
    *("tokens_per_s_per_gpu", "mfu", "peak_memory_mb", "cause"),
)


@dataclass(frozen=True, repr=False)
class Results:
    """What `load` found, as DataFrames. docs/results.md describes the columns.

    >>> results = megasweep.load("outputs/demo")  # doctest: +SKIP
    >>> results.steps.pivot(index="iteration", columns="run_id", values="loss")  # doctest: +SKIP
    """

    runs: pd.DataFrame
    steps: pd.DataFrame
    rejected: list[Rejected]
    validations: pd.DataFrame
    memory: pd.DataFrame
    timers: pd.DataFrame
    skipped: pd.DataFrame
    planned: dict[str, Run] = field(default_factory=dict, repr=False)  # a sweep's, by run_id

    def _overview(self) -> Overview:
        runs = self.runs
        tally = ", ".join(f"{n} {status}" for status, n in runs["status"].value_counts().items())
        notes = ["Step times on a CPU say nothing about a GPU."] * any(runs["device"] == "cpu")
        notes += stand_in_notices(runs["stand_in_kernels"])
        return Overview(f"{count(len(runs), 'run')}: {tally}", runs, _SHOWN, notes)

    def __repr__(self) -> str:
        return self._overview().text()

    def _repr_html_(self) -> str:
        return self._overview().html()


def load(
    *paths: str | os.PathLike[str],
    hardware: str | None = None,
    peak_tflops: float | None = None,
    progress: bool = False,
    tokens: float | str | None = None,
    gpu_hour_price: float | None = None,
) -> Results:
    """Do what `megasweep.load` does, without ranking the runs."""
    if peak_tflops is not None and not 0 < peak_tflops < math.inf:
        raise UsageError(f"A peak of {peak_tflops} TFLOP/s is not possible. An H100's is 989.")
    job_tokens = checked_job(tokens, gpu_hour_price)
    sources = Sources(paths)
    runs = _runs(sources, progress)
    if not runs:
        raise UsageError(_found_nothing(paths, sources.skipped))
    ids: set[str] = set()
    for run in (loaded.record for loaded in runs):
        if run.run_id in ids:  # the same run in two sweeps
            run.run_id += f"-{len(ids)}"
        ids.add(run.run_id)
        if hardware and not (run.hardware or run.device == "cpu"):
            run.hardware, run.peak_tflops = hardware, peak_of(hardware)
        if peak_tflops and run.device != "cpu":
            run.peak_tflops = peak_tflops
    timed = np.concatenate([measure(loaded) for loaded in runs])
    for loaded in runs:
        measure_job(loaded, job_tokens, gpu_hour_price)
    skipped = [(str(path), reason) for path, reason in sorted(sources.skipped.items())]
    return Results(
        runs=_frame([list(loaded.record.row.values()) for loaded in runs], RUN_COLUMNS),
        steps=_steps(runs, timed),
        rejected=list(dict.fromkeys(p for m in sources.manifests.values() for p in m.rejected)),
        **{kind: _records(runs, kind) for kind in RECORD_COLUMNS},
        skipped=_frame(skipped, {"source": "object", "reason": "object"}),
        planned={loaded.record.run_id: loaded.planned for loaded in runs if loaded.planned},
    )


def _runs(sources: Sources, progress: bool) -> list[LoadedRun]:
    sweeps = {folder: SweepRuns(folder, manifest) for folder, manifest in sources.manifests.items()}
    cached = {log: cache for sweep in sweeps.values() for log, cache in sweep.logs.items()}
    readings = read_all({**dict.fromkeys(sources.files), **cached}, progress=progress)
    readable, events, baselines = {}, {}, {}
    for path in sources.files:
        if not isinstance(reading := readings[path], str):
            if is_event_file(path):
                events[path] = reading[0]
            else:
                readable[path] = reading
        elif isinstance(saved := read_baseline(path), str | None):
            sources.skipped[path] = saved or reading
        elif path in sources.named:
            baselines[path] = saved
        else:  # it may lie beside the very logs that it was made from
            sources.skipped[path] = "a baseline is read only if it is named"
    logs = {}
    for log in joined(readable):
        if any(map(is_training, log.launches)):
            logs[log.files[0]] = log
        else:
            sources.skipped |= dict.fromkeys(log.files, _NO_TRAINING)
    names = names_for(list(logs))
    runs: list[LoadedRun] = []
    for source in sources.found:
        if not isinstance(source, Path):
            runs += sweeps[source].loaded(readings)
        elif source in logs:
            runs += runs_in(logs[source], names[source])
        else:
            runs += baselines.get(source, [])
    logged = [run for run in runs if Path(run.record.origin) not in baselines]
    return [*runs, *event_runs(events, logged, sources.skipped)]


def _found_nothing(paths: Sequence[object], skipped: dict[Path, str]) -> str:
    if len(paths) == len(skipped) == 1 and not (path := next(iter(skipped))).is_dir():
        return f"{path} is not a training log: {skipped[path]}."
    lines = [f"Found no sweep and no training log in {', '.join(map(str, paths)) or 'no path'}."]
    lines += [f"  {path}: {reason}" for path, reason in list(skipped.items())[:_MOST_REASONS]]
    return "\n".join(lines)


def _frame(rows: Sequence[Sequence[object]], columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(columns), dtype=object).astype(columns)


def _records(runs: list[LoadedRun], kind: str) -> pd.DataFrame:
    rows = [
        (run.record.run_id, *record)
        for run in runs
        for launch in run.launches
        for record in getattr(launch, kind)
    ]
    return _frame(rows, RECORD_COLUMNS[kind])


def _steps(runs: list[LoadedRun], timed: Mask) -> pd.DataFrame:
    launches = [launch for run in runs for launch in run.launches]
    lengths = [sum(len(launch.steps) for launch in run.launches) for run in runs]
    ids = pd.array([run.record.run_id for run in runs], dtype="str")
    workloads = pd.array([run.record.workload for run in runs], dtype="str")
    owners = np.repeat(np.arange(len(runs)), lengths)
    made = {"run_id": ids.take(owners), "workload": workloads.take(owners), "timed": timed}
    names = dict.fromkeys([*STEP_COLUMNS, *(n for x in launches for n in x.steps.columns)])
    columns = {name: made[name] if name in made else column(name, *launches) for name in names}
    return pd.DataFrame(columns, copy=False).astype({"iteration": "int64"})
