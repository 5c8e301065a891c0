"""`megasweep.plan`, and the plan as JSON and as DataFrames."""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megasweep.analysis.formats import count
from megasweep.analysis.notices import NO_DISTRIBUTED_OPTIMIZER, stand_in_notices
from megasweep.api.request import Folder, Request, Words, requested
from megasweep.launching.rehearsing import with_real_runs
from megasweep.launching.validating import validated
from megasweep.sweeps.planning.long_jobs import fastest_first, full_jobs, totals_of
from megasweep.sweeps.planning.rehearsal import rehearsal_of
from megasweep.sweeps.spec.flag_homes import with_former_keys
from megasweep.sweeps.spec.layout import FLEX_BACKENDS
from megasweep.sweeps.spec.records import Rejected, Run
from megasweep.sweeps.store.folder import SweepFolder

if TYPE_CHECKING:
    import pandas as pd

_FSDP = {"--use-megatron-fsdp", "--use-torch-fsdp2"}  # these shard the optimizer too
_SHOWN = (
    *("gpus", "pred_peak_mem_gb", "pred_fits", "pred_step_time_s"),
    *("pred_gpu_hours", "pred_days", "pred_cost"),
)


def plan(
    *overrides: Words, config_dir: Folder | None = None, config_name: str | None = None
) -> "Plan":
    """List the runs that `run` would launch, with their predicted memory, time and cost.

    The overrides are those of `megasweep plan`, one in each argument. Nothing is launched, written
    or printed. Bad input, or a sweep of which no point can run, raises `UsageError`.

    >>> import megasweep
    >>> planned = megasweep.plan("model=gpt_126m", "hardware=h100", "gpus=2", "train.lr=1e-4,3e-4")
    >>> planned.runs.groupby("train.lr").size().to_dict()
    {0.0001: 3, 0.0003: 3}
    """
    with requested(overrides, config_dir, config_name) as request:
        planned = Plan(request)
        planned.real.require_runs()
        return planned


class Plan:
    """What `plan` returns. With `rehearse=true`, it lists the small runs of the rehearsal.

    >>> import megasweep
    >>> planned = megasweep.plan("model=gpt_126m", "hardware=h100", "gpus=8", "parallel.pp=1")
    >>> sorted(planned.runs["tp"].tolist()), planned.rejected["tp"].tolist()
    ([1, 2, 4], [8])
    """

    def __init__(self, request: Request) -> None:
        self.real = validated(request.plan())
        self.rehearsal = rehearsal_of(self.real)
        self.listed = self.rehearsal.plan if self.rehearsal else self.real
        self.fastest_first = fastest_first(self.listed.runs, self.listed.points)

    @property
    def out(self) -> Path:
        """The sweep folder that `run` would use."""
        return self.listed.out

    @cached_property
    def runs(self) -> "pd.DataFrame":
        """A row for each run, fastest first: the fields of `plan --json`, and each setting."""
        # Imported here, since the command needs no pandas.
        from megasweep.analysis.runs.setting_columns import typed_frame, with_setting_columns

        rows = self.to_dict()["runs"]
        names = rows[0] if rows else [field.name for field in dataclasses.fields(Run)]
        return with_setting_columns(typed_frame(rows, names, Run), self.fastest_first)

    @cached_property
    def rejected(self) -> "pd.DataFrame":
        """A row for each point that cannot run, with its `reasons`."""
        from megasweep.analysis.runs.setting_columns import typed_frame

        names = [field.name for field in dataclasses.fields(Rejected)]
        return typed_frame(list(map(vars, self.listed.rejected)), names, Rejected)

    @property
    def notes(self) -> list[str]:
        """The warnings, and what a reader of the table might wrongly assume."""
        return [*self.real.warnings, *self.listed.prediction_notes, *notes_on(self.listed.runs)]

    def to_dict(self) -> dict[str, Any]:
        """Return what `megasweep plan --json` prints.

        >>> import megasweep
        >>> megasweep.plan("hardware=cpu").to_dict()["runs"][0]["name"]
        'gpt_tiny_dp1_tp1_pp1_fp32_local'
        """
        planned, validation = self.listed, self.real.validation
        content = {
            "out": str(planned.out),
            "runs": [
                vars(run)
                | {
                    "settings": with_former_keys(run.settings),
                    "fp8_emulated": bool(run.emulated_recipe),
                    "stand_in_kernels": run.uses_stand_in_kernels,
                }
                for run in map(self._as_launched, self.fastest_first)
            ],
            "rejected": [vars(point) for point in planned.rejected],
            "totals": totals_of(planned.launched),
            "jobs": [job.as_json() for job in full_jobs(planned.runs, planned.points)],
            "filtered": planned.filtered,
            "nearest": planned.nearest,
            "prediction_notes": planned.prediction_notes,
            "notes": notes_on(planned.runs),
            "validated": bool(validation.asked),
            "could_not_be_checked": [
                {"runs": [run.id for run in runs], "reason": reason}
                for reason, runs in (validation.unchecked | validation.left_out).items()
            ],
        }
        return with_real_runs(content, self.rehearsal) if self.rehearsal else content

    def _as_launched(self, run: Run) -> Run:
        # Few runs have marks, and a large plan has no time to copy all the others.
        texts = " ".join([*run.argv, *run.env.values()])
        return SweepFolder(self.out).as_launched(run) if run.tracking or "<<" in texts else run

    def _overview(self) -> Any:
        from megasweep.analysis.runs.overview import Overview

        planned = self.listed
        title = f"{count(len(planned.runs), 'run')}, {len(planned.rejected):,} rejected"
        figures = () if self.rehearsal else _SHOWN  # predictions for its small runs would mislead
        return Overview(f"{title}, for {planned.out}", self.runs, figures, self.notes)

    def __repr__(self) -> str:
        return str(self._overview().text())

    def _repr_html_(self) -> str:
        return str(self._overview().html())


def notes_on(runs: list[Run]) -> list[str]:
    """Return the notes on what a reader of the table might wrongly assume."""
    notes = stand_in_notices(run.uses_stand_in_kernels for run in runs)
    if libraries := sorted({run.dispatcher for run in runs}.intersection(FLEX_BACKENDS)):
        notes.append(
            f"The runs with dispatcher {' or '.join(libraries)} need that library where they "
            "train. parallel.dispatcher=alltoall needs none."
        )
    return notes + [NO_DISTRIBUTED_OPTIMIZER] * any(map(_lacks_distributed_optimizer, runs))


def _lacks_distributed_optimizer(run: Run) -> bool:
    is_replicated = run.dp > 1 and run.device == "cuda" and not run.program
    return is_replicated and not run.distributed_optimizer and _FSDP.isdisjoint(run.argv)
