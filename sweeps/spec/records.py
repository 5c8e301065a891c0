"""The runs, starts and rejected points of a plan, as the plain data that sweep.json holds."""

import hashlib
import json
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, Self

from megasweep.sweeps.errors import only_for_megatron
from megasweep.sweeps.spec.layout import AXES, Axes, Layout

_axes_of = attrgetter(*AXES)


def digest(*facts: object) -> str:
    return digest_of_json(json.dumps(facts, sort_keys=True))


def digest_of_json(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True, kw_only=True)
class Job:
    """Something to launch: a run, or a start, which makes the checkpoint that runs begin from."""

    id: str
    name: str
    gpus: int
    device: str
    argv: list[str]
    env: dict[str, str]
    secret_env: list[str]  # names only; the values travel in the inherited environment
    checkout: str | None
    script: str | None = None  # the entry, unless it is the checkout's pretrain_gpt.py or built in
    image: str | None = None
    program: dict[str, Any] | None = None  # a `Program`; None is Megatron's trainer, with argv
    tracking: dict[str, Any] | None = None  # where its curves go, which its id leaves out
    # A launch sets this with `updated`. It is no field, since each attempt may have another.
    snapshot: ClassVar[str | None] = None

    @property
    def is_timed(self) -> bool:
        return bool(self.program and self.program["is_timed"])

    @property
    def uses_stand_in_kernels(self) -> bool:
        return self.device == "cpu" and self.flag("--transformer-impl") == "transformer_engine"

    def updated(self, **changes: Any) -> Self:
        """Do what `dataclasses.replace` does, ten times as fast."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def flag(self, name: str) -> str | None:
        """Return the value that follows the flag `name` on the command line."""
        return self.argv[self.argv.index(name) + 1] if name in self.argv[:-1] else None


@dataclass(frozen=True, kw_only=True)
class _Subject:
    workload: str = "megatron"
    model: str
    hardware: str


@dataclass(frozen=True, kw_only=True)
class Labels(Axes, _Subject):
    """The columns that a run and a rejected point have in common."""

    dtype: str | None  # None where it does not apply to the workload
    fp8: str
    impl: str | None

    @property
    def layout(self) -> Layout:
        return Layout._make(_axes_of(self))


@dataclass(frozen=True, kw_only=True)
class Run(Labels, Job):
    dp: int
    emulated_recipe: dict[str, Any] | None  # the recipe, where a CPU emulates it
    start: str | None  # the id of the job that makes its starting checkpoint
    settings: dict[str, Any]  # everything else that decides the result, by config key
    # What was swept and may not be among those, such as a user's own key or a group's option.
    swept: dict[str, Any] | None = None
    work: dict[str, Any] | None = None  # equal in runs that can be ranked; None uses `settings`
    peak_tflops: float | None = None
    gpus_per_node: int = 8
    nvlink_domain: int | None = None
    warnings: list[str] = field(default_factory=list)
    chart_point: dict[str, Any] | None = None  # a `ChartPoint`, for latency plots and speed-ups
    job_tokens: int | None = None  # of the full job, if this run is only a short sample of it
    gpu_hour_price: float | None = None
    # As predicted when it was last planned. None is unknown.
    usable_memory_gb: float | None = None  # what pred_fits is judged against
    activation_factor: float = 1.0
    pred_peak_mem_gb: float | None = None  # GiB allocated, on the fullest rank
    pred_peak_mem_gb_low: float | None = None
    pred_peak_mem_gb_high: float | None = None
    pred_fits: str | None = None  # yes, borderline or no
    pred_step_time_s: float | None = None
    pred_step_time_s_low: float | None = None
    pred_step_time_s_high: float | None = None
    pred_step_parts_s: dict[str, float] | None = None
    pred_gpu_hours: float | None = None  # of its training steps alone
    pred_days: float | None = None  # these three are of the full job
    pred_job_gpu_hours: float | None = None
    pred_cost: float | None = None

    def require_megatron(self, feature: str) -> None:
        if self.program:
            raise only_for_megatron(feature, self.workload)


@dataclass(frozen=True, kw_only=True)
class Rejected(Labels):
    # It is None in a point that format version 1 rejected.
    micro_batch_size: int | None = None  # type: ignore[assignment]
    reasons: tuple[str, ...]
    varied: str = ""  # the workload's own settings that tell it from other points


@dataclass(frozen=True, kw_only=True)
class ChartPoint:
    """Runs with one subject and context share a plot: a line for each variant, along the size."""

    subject: str
    context: dict[str, Any]  # everything else that bears on the time, but for the seed
    size_name: str | None
    size: float | None
    variant: str
    baseline: str | None = None  # the variant that speed-ups are over; by default the first
