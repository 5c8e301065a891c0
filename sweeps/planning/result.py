"""What planning produces: the runs, the jobs that they start from, and the rejected points."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.long_jobs import long_job_warnings
from megasweep.sweeps.spec.layout import Layout
from megasweep.sweeps.spec.naming import varying_keys
from megasweep.sweeps.spec.records import Job, Labels, Rejected, Run
from megasweep.sweeps.spec.settings import Hardware, Launcher, Settings
from megasweep.sweeps.store.folder import Manifest

_REASONS_SHOWN = 6
# These keys are in a rejected point's labels already, or do not make it another point.
_NOT_IN_VARIED = re.compile(r"(model|fp8)\.|train\.seed|parity|\w+\.digest")


@dataclass(frozen=True)
class Validation:
    """The outcome of Megatron's own validation of some runs. Each dict is keyed by the message."""

    asked: list[Run] = field(default_factory=list)
    refused: dict[str, list[Run]] = field(default_factory=dict)
    unchecked: dict[str, list[Run]] = field(default_factory=dict)  # cut short by this machine
    left_out: dict[str, list[Run]] = field(default_factory=dict)  # never put to Megatron


@dataclass(frozen=True, kw_only=True)
class Plan:
    out: Path
    runs: list[Run]
    starts: list[Job]
    rejected: list[Rejected]
    launcher: Launcher
    hardware: list[Hardware]  # of the runs
    filtered: int  # valid layouts that `filter=` left out
    nearest: list[str]  # where nothing can run, overrides that would change that
    prediction_notes: list[str]  # what the predictions lack, and why
    skip_oversized: bool
    points: dict[str, tuple[Settings, Layout]] = field(repr=False)  # by run id
    secrets: dict[str, str] = field(repr=False)
    sources: dict[Path, bytes] = field(default_factory=dict, repr=False)  # what the ids cover
    config_warnings: Sequence[str] = ()
    validate: bool | Literal["auto"] = "auto"
    validation: Validation = field(default_factory=Validation, repr=False)
    before_validation: Sequence[Run] = field(default=(), repr=False)  # if it refused any

    @property
    def manifest(self) -> Manifest:
        return Manifest(
            runs=self.runs,
            starts=self.starts,
            rejected=self.rejected,
            named_among=self.before_validation,
        )

    def after(self, validation: Validation) -> "Plan":
        """Move the runs that Megatron refused to the rejected points. Names and `out` stay."""
        reasons = {run.id: reason for reason, runs in validation.refused.items() for run in runs}
        if not any(run.id in reasons for run in self.runs):
            return dataclasses.replace(self, validation=validation)
        runs = [run for run in self.runs if run.id not in reasons]
        swept = varying_keys([run.settings for run in self.runs])
        refused = (_as_rejected(r, reasons[r.id], swept) for r in self.runs if r.id in reasons)
        needed = {run.start for run in runs}
        return dataclasses.replace(
            self,
            runs=runs,
            starts=[job for job in self.starts if job.id in needed],
            rejected=[*self.rejected, *dict.fromkeys(refused)],
            validation=validation,
            before_validation=self.runs,
        )

    @property
    def launched(self) -> list[Run]:
        """The runs that are not skipped as too large."""
        return [run for run in self.runs if run.pred_fits != "no" or not self.skip_oversized]

    @property
    def warnings(self) -> list[str]:
        counts = Counter(warning for run in self.runs for warning in run.warnings)
        return [
            *(f"Warning: {text}" for text in self.config_warnings),
            *(f"Warning, for {n} of {len(self.runs)} runs: {text}" for text, n in counts.items()),
            *long_job_warnings(self.launched, self.launcher),
        ]

    def require_runs(self) -> None:
        if self.runs:
            return
        reasons = list(dict.fromkeys(r for point in self.rejected for r in point.reasons))
        more = len(reasons) - _REASONS_SHOWN
        lines = reasons[:_REASONS_SHOWN] + [f"and {more} more, which `plan` lists"] * (more > 0)
        if self.filtered:
            lines.insert(0, f"filter= leaves out all {self.filtered} valid layouts")
        lines = lines or ["no layout is valid, and filter= hides the reasons; plan without it"]
        text = "No point of the sweep can run:" + "".join(f"\n  {line}" for line in lines)
        if self.nearest:
            text += "\nThe nearest layouts that can:" + "".join(f"\n  {x}" for x in self.nearest)
        raise UsageError(text)


def _as_rejected(run: Run, reason: str, swept: list[str]) -> Rejected:
    """Describe a run as a rejected point, which is the same for all of its seeds."""
    labels = {label.name: getattr(run, label.name) for label in dataclasses.fields(Labels)}
    shown = (key for key in swept if key in run.settings and not _NOT_IN_VARIED.match(key))
    varied = " ".join(f"{key}={run.settings[key]}" for key in shown)
    return Rejected(**labels, reasons=(reason,), varied=varied)
