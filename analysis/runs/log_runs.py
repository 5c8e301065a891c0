"""Runs from logs that megasweep did not launch."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.job_files import JobLog
from megasweep.analysis.logs.outcomes import is_training, judge_log
from megasweep.analysis.runs.columns import RunRecord
from megasweep.analysis.runs.gpus import peak_of
from megasweep.analysis.runs.logged_settings import (
    logged_axes,
    logged_dtype,
    logged_fp8,
    logged_impl,
    logged_settings,
)
from megasweep.analysis.runs.measurements import LoadedRun, logged_batch
from megasweep.sweeps.files import printable
from megasweep.sweeps.spec.records import digest

_TE_FOLDER = re.compile(r"(\w+?)_dp(\d{1,6})_tp(\d{1,6})_pp(\d{1,6})_sp(\d{1,6})")
_TE_FILE = re.compile(r"(te|megatron)(?:_fp8_(\w+))?\.txt(?:\.gz)?")
_LOG_SUFFIX = re.compile(r"(\.(log|out|txt|json))?(\.gz)?$")


def runs_in(log: JobLog, name: str) -> Iterator[LoadedRun]:
    path, launches = log.files[0], list(filter(is_training, log.launches))
    for number, launch in enumerate(launches, 1):
        outcome, arguments, trainer = judge_log(launch), Arguments(launch.arguments), launch.trainer
        # A job script may have listed GPUs that the run did not use.
        gpu = None if trainer.get("device") == "cpu" else launch.versions.get("gpu")
        is_megatron = launch.dialect == "megatron"
        run = RunRecord(
            run_id=digest(str(path), number),
            name=name + (f"#{number}" if len(launches) > 1 else ""),
            source=str(path),
            origin=str(path),
            files=list(map(str, log.files)),
            dialect=launch.dialect,
            workload=launch.workload.get("name", "megatron" if is_megatron else None),
            status=str(outcome.status),
            cause=outcome.cause,
            evidence=outcome.evidence,
            started_at=next(iter(launch.first_stamps), "").replace(" ", "T") or None,
            audit=launch.audit or None,
            axes=logged_axes(arguments),
            dtype=logged_dtype(arguments),
            impl=logged_impl(arguments),
            fp8=logged_fp8(arguments, trainer.get("emulated_recipe")),
            fp8_emulated=bool(trainer.get("emulated_recipe")),
            stand_in_kernels=trainer.get("stand_in_kernels") is True,
            settings=logged_settings(arguments, logged_batch([launch]), launch.dialect),
            arguments=launch.arguments,
            versions=launch.versions,
            device=trainer.get("device"),
            hardware=gpu,
            peak_tflops=peak_of(gpu),
        )
        _complete_from_te_path(run, path)
        yield LoadedRun(run, [launch], arguments)


def _complete_from_te_path(run: RunRecord, path: Path) -> None:
    """TE's convergence tests name their logs `gpt3_126m_dp2_tp2_pp1_sp2/te_fp8_hybrid.txt`."""
    if not (folder := _TE_FOLDER.fullmatch(path.parent.name)):
        return
    dp, tp, pp, sp = map(int, folder.groups()[1:])
    named = {"gpus": dp * tp * pp, "dp": dp, "tp": tp, "pp": pp, "sp": sp > 1}
    run.axes |= {axis: size for axis, size in named.items() if run.axes[axis] is None}
    run.model = folder[1]
    if file := _TE_FILE.fullmatch(path.name):
        run.impl = run.impl or ("te" if file[1] == "te" else "local")
        run.fp8 = run.fp8 or file[2] or "none"


def names_for(paths: list[Path]) -> dict[Path, str]:
    """Name each path relative to their common folder, without its suffix if that is unique."""
    if not paths:
        return {}
    root = os.path.commonpath([path.parent for path in paths])
    full = {path: printable(str(path.relative_to(root))) for path in paths}
    short = {path: _LOG_SUFFIX.sub("", name, count=1) for path, name in full.items()}
    uses = Counter(short.values())
    return {p: short[p] if short[p] and uses[short[p]] == 1 else full[p] for p in paths}
