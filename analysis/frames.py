"""Sweep folders and logs as two DataFrames."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from megasweep.analysis.logged_settings import logged_settings
from megasweep.analysis.megatron_log import Launch, Step, read_log
from megasweep.analysis.outcomes import judge
from megasweep.sweeps.attempts import Attempt, attempts_in
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.folder import Manifest, SweepFolder
from megasweep.sweeps.records import Rejected, digest
from megasweep.sweeps.states import survey

RUN_COLUMNS = {
    "run_id": "str",
    "name": "str",
    "source": "object",
    "status": "str",
    "gpus": "Int64",
    "dp": "Int64",
    "tp": "Int64",
    "pp": "Int64",
    "sp": "boolean",
    "dtype": "object",
    "fp8": "object",
    "impl": "object",
    "last_iteration": "Int64",
    "final_loss": "float64",
    "val_loss": "float64",
    "val_ppl": "float64",
    "step_ms_median": "float64",
    "step_ms_mean": "float64",
    "tokens_per_s_per_gpu": "float64",
    "peak_memory_mb": "float64",
    "fp8_emulated": "bool",
    "model": "object",
    "hardware": "object",
    "device": "object",
    "start": "object",
    "cause": "object",
    "attempts": "Int64",
    "hosts": "object",
    "versions": "object",
    "settings": "object",
}
STEP_COLUMNS = {
    "run_id": "str",
    "iteration": "int64",
    "loss": "float64",
    "step_ms": "float64",
    "grad_norm": "float64",
    "lr": "float64",
}
_LOG_SUFFIXES = (".log", ".out", ".txt")

Row = dict[str, Any]


@dataclass(frozen=True)
class Results:
    """What `load` found. docs/results.md describes the columns."""

    runs: pd.DataFrame
    steps: pd.DataFrame
    rejected: list[Rejected] = field(default_factory=list)


def load(*paths: str | os.PathLike[str]) -> Results:
    """Read sweep folders, Megatron-LM logs, and folders that hold either."""
    runs: dict[str, Row] = {}
    steps: list[tuple[object, ...]] = []
    rejected: dict[Rejected, None] = {}
    for source in dict.fromkeys(source for path in paths for source in _sources(Path(path))):
        if isinstance(source, SweepFolder):
            manifest = source.read()
            rejected |= dict.fromkeys(manifest.rejected)
            found = _sweep(source, manifest)
        else:
            found = _log(source)
        for row, launches in found:
            if row["run_id"] in runs:  # the same run in two sweeps
                row["run_id"] += f"-{len(runs)}"
            runs[row["run_id"]] = row | _measurements(row, launches)
            steps += [
                (row["run_id"], s.iteration, s.loss, s.step_ms, s.grad_norm, s.lr)
                for launch in launches
                for s in launch.steps
            ]
    if not runs:
        listed = ", ".join(map(str, paths)) or "no path"
        raise UsageError(f"Found no sweep and no Megatron-LM training log in {listed}.")
    return Results(
        pd.DataFrame(runs.values(), columns=list(RUN_COLUMNS)).astype(RUN_COLUMNS),
        pd.DataFrame(steps, columns=list(STEP_COLUMNS)).astype(STEP_COLUMNS),
        list(rejected),
    )


def _sources(path: Path) -> Iterator[SweepFolder | Path]:
    path = user_path(path)
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a sweep folder, a log or a folder of logs.")
    if SweepFolder(path).exists():
        yield SweepFolder(path)
    elif not path.is_dir():
        yield path
    else:
        for child in sorted(path.iterdir()):
            is_folder = child.is_dir() and not child.is_symlink() and child.name[0] != "."
            if is_folder or (child.suffix in _LOG_SUFFIXES and child.is_file()):
                yield from _sources(child)


def _sweep(folder: SweepFolder, manifest: Manifest) -> Iterator[tuple[Row, list[Launch]]]:
    states = survey(folder, manifest).states
    for run in manifest.runs:
        state = states[run.id]
        row = vars(run) | {
            "run_id": run.id,
            "source": state.log and str(state.log),
            "status": str(state.status),
            "cause": state.record.cause,
            "fp8_emulated": run.emulated_recipe is not None,
            "attempts": state.attempt.number if state.attempt else 0,
            "hosts": state.record.hosts,
            "versions": state.record.versions,
        }
        yield row, _joined(attempts_in(folder.home(run)) if state.attempt else [])


def _joined(attempts: list[Attempt]) -> list[Launch]:
    """The latest attempt, after those steps of earlier ones that its checkpoint holds."""
    launches: list[Launch] = []
    for attempt in reversed(attempts):
        launch = read_log(attempt.log)[-1] if attempt.log.exists() else Launch()
        if launches:
            kept_up_to = launches[0].resumed_at
            if not launch.steps or launch.steps[0].iteration > kept_up_to:
                continue
            launch.steps = [step for step in launch.steps if step.iteration <= kept_up_to]
        elif not launch.steps and not launch.resumed_at and attempt.read().batch:
            continue  # a requeued job that has not got going has replaced nothing yet
        launches.insert(0, launch)
        if not launch.resumed_at:
            break
    return launches or [Launch()]


def _log(path: Path) -> Iterator[tuple[Row, list[Launch]]]:
    launches = [launch for launch in read_log(path) if launch.steps or launch.arguments]
    for number, launch in enumerate(launches, 1):
        outcome = judge(launch)
        row = logged_settings(launch) | {
            "run_id": digest(str(path), number),
            "name": f"{path.parent.name}/{path.stem}" + (f"#{number}" if len(launches) > 1 else ""),
            "source": str(path),
            "status": str(outcome.status),
            "cause": outcome.cause,
        }
        yield row, [launch]


def steady_step_times(steps: list[Step]) -> list[float]:
    """Without warm-up: the first tenth of the lines, from 2 to 10 of them, but never the last."""
    warm_up = max(1, min(max(2, len(steps) // 10), 10, len(steps) - 1))
    return [step.step_ms for step in steps[warm_up:] if not math.isnan(step.step_ms)]


def _measurements(row: Row, launches: list[Launch]) -> Row:
    times = [ms for launch in launches for ms in steady_step_times(launch.steps)]
    last = next((launch.steps[-1] for launch in reversed(launches) if launch.steps), None)
    peaks = [launch.peak_memory_mb for launch in launches if launch.peak_memory_mb > 0]
    median = statistics.median(times) if times else None
    batch = row["settings"].get("train.global_batch_size")
    sequence = row["settings"].get("model.seq_length")
    known = batch and sequence and median and row["gpus"]
    return {
        "last_iteration": last and last.iteration,
        "final_loss": last and last.loss,
        "val_loss": launches[-1].val_loss,
        "val_ppl": launches[-1].val_ppl,
        "step_ms_median": median,
        "step_ms_mean": statistics.fmean(times) if times else None,
        "tokens_per_s_per_gpu": 1000 * batch * sequence / median / row["gpus"] if known else None,
        "peak_memory_mb": max(peaks, default=None),
    }
