"""The public `load`, whose runs know their configuration and its rank."""

import os
from dataclasses import replace

import pandas as pd

from megasweep.analysis.comparing.groups import compared_runs
from megasweep.analysis.runs import frames
from megasweep.analysis.runs.setting_columns import with_setting_columns
from megasweep.analysis.summary.findings import rank
from megasweep.analysis.summary.tables import RANK_COLUMNS, rank_rows
from megasweep.sweeps.spec.flag_homes import with_former_keys


def load(
    *paths: str | os.PathLike[str],
    hardware: str | None = None,
    peak_tflops: float | None = None,
    progress: bool = False,
    tokens: float | str | None = None,
    gpu_hour_price: float | None = None,
) -> frames.Results:
    """Read sweep folders, training logs, folders that hold either, and baselines.

    `hardware` names the GPU of logs that do not. `peak_tflops` replaces the peak that MFU is
    measured against. `progress` shows a bar, on a terminal. `tokens`, such as 1e12 or "20B",
    and `gpu_hour_price` describe the full job, for `job_days`, `job_gpu_hours` and `job_cost`.

    >>> results = megasweep.load("outputs/demo", "logs/")  # doctest: +SKIP
    >>> results.runs[["name", "status", "train.lr", "step_ms_median"]]  # doctest: +SKIP
    """
    results = frames.load(
        *paths,
        hardware=hardware,
        peak_tflops=peak_tflops,
        progress=progress,
        tokens=tokens,
        gpu_hour_price=gpu_hour_price,
    )
    rows = rank_rows(rank(compared_runs(results)).contests)
    by_id = {run.run_id: row for run, row in rows.items()}
    ranks = pd.DataFrame([by_id[one] for one in results.runs["run_id"]], dtype=object)
    runs = results.runs.assign(settings=results.runs["settings"].map(with_former_keys))
    planned = [results.planned.get(one) for one in runs["run_id"]]
    runs = with_setting_columns(runs.join(ranks.astype(RANK_COLUMNS)), planned)
    return replace(results, runs=runs)
