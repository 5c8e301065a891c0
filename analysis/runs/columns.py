"""A run's typed record, and the DataFrames' columns. docs/results.md says what each holds."""

from dataclasses import dataclass, field
from typing import Any, get_type_hints

from megasweep.analysis.logs.launch import Memory, Timer, Validation
from megasweep.sweeps.spec.budget import LONG_DAYS, has_budget
from megasweep.sweeps.spec.layout import AXIS_TYPES, MESH_AXES

Mesh = dict[str, int | None]  # by the names in MESH_AXES; a switch such as sp is a bool


@dataclass(kw_only=True, eq=False)
class RunRecord:
    """One row of `Results.runs`, whose columns follow these fields. What is unknown is None."""

    run_id: str
    name: str
    source: str | None = None
    status: str
    axes: Mesh = field(default_factory=lambda: dict.fromkeys(MESH_AXES))  # a column each
    dtype: str | None = None
    fp8: str | None = None
    impl: str | None = None
    fp8_emulated: bool = False
    last_iteration: int | None = None
    final_loss: float | None = None
    val_loss: float | None = None
    val_ppl: float | None = None
    step_ms_median: float | None = None
    step_ms_low: float | None = None
    step_ms_high: float | None = None
    step_ms_mean: float | None = None
    step_ms_p99: float | None = None
    step_ms_min: float | None = None
    step_ms_max: float | None = None
    timed_steps: int = 0
    tokens_per_s_per_gpu: float | None = None
    tokens_per_s_per_gpu_low: float | None = None
    tokens_per_s_per_gpu_high: float | None = None
    tflops_per_gpu: float | None = None
    mfu: float | None = None
    peak_tflops: float | None = None
    peak_memory_mb: float | None = None
    peak_memory_is_early: bool | None = None
    pred_step_time_s: float | None = None
    pred_peak_mem_gb: float | None = None
    pred_gpu_hours: float | None = None
    pred_fits: str | None = None
    pred_step_time_s_low: float | None = None
    pred_step_time_s_high: float | None = None
    pred_peak_mem_gb_low: float | None = None
    pred_peak_mem_gb_high: float | None = None
    model: str | None = None
    hardware: str | None = None
    device: str | None = None
    dialect: str | None = None
    start: str | None = None
    cause: str | None = None
    evidence: str | None = None
    differs_from_plan: str | None = None
    attempts: int | None = None
    hosts: str | None = None
    started_at: str | None = None
    origin: str = ""
    command: str | None = None
    files: list[str] = field(default_factory=list)
    audit: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    first_call_ms: float | None = None
    workload: str | None = None
    work: dict[str, Any] | None = None
    checks: list[dict[str, Any]] | None = None
    stand_in_kernels: bool = False
    step_ms_trimmed_mean: float | None = None
    step_ms_fastest_third: float | None = None
    rerun_command: str | None = None
    trackers: dict[str, str] = field(default_factory=dict)
    params: int | None = None
    tokens: int | None = None
    job_tokens: int | None = None
    job_days: float | None = None
    job_gpu_hours: float | None = None
    job_cost: float | None = None
    gpu_hour_price: float | None = None
    pred_days: float | None = None
    pred_job_gpu_hours: float | None = None
    pred_cost: float | None = None

    @property
    def gpus(self) -> int | None:
        return self.axes["gpus"]

    @property
    def tp(self) -> int | None:
        return self.axes["tp"]

    @property
    def pp(self) -> int | None:
        return self.axes["pp"]

    @property
    def is_planned(self) -> bool:
        """Whether the run comes from a sweep, which knows all its settings, unlike a log."""
        return "parity" in self.settings or self.work is not None

    @property
    def has_full_job(self) -> bool:
        """Whether its days and cost are known, and were asked for or are worth saying."""
        if self.job_days is None:
            return False
        is_a_sample = self.status == "completed" and (self.job_tokens or 0) > 2 * (self.tokens or 0)
        is_asked = is_a_sample or self.job_cost is not None
        on_gpus = self.device != "cpu"  # a CPU's days would only crowd a tiny ladder's tables
        return is_asked or (has_budget(self.settings) and on_gpus) or self.job_days >= LONG_DAYS

    @property
    def row(self) -> dict[str, Any]:
        """The values by column name, for writing a table."""
        values = vars(self) | self.axes
        return {name: values[name] for name in RUN_COLUMNS}


_DTYPES: dict[object, str] = {
    str: "str",
    bool: "bool",
    bool | None: "boolean",
    **dict.fromkeys((int, int | None), "Int64"),
    **dict.fromkeys((float, float | None), "float64"),
}


def columns_of(record: type) -> dict[str, str]:
    """Return pandas' dtype for each field of a record."""
    hints: dict[str, object] = {}
    for name, hint in get_type_hints(record).items():
        if hint == Mesh:
            hints |= {axis: AXIS_TYPES[axis] | None for axis in MESH_AXES}
        else:
            hints[name] = hint
    return {name: _DTYPES.get(hint, "object") for name, hint in hints.items()}


RUN_COLUMNS = columns_of(RunRecord) | {"origin": "object"}  # as the other paths are
STEP_COLUMNS = ("run_id", "iteration", "loss", "step_ms", "grad_norm", "lr", "timed", "workload")
# Each key is the field of `Launch` and of `Results` that holds such records.
RECORD_COLUMNS = {
    kind: {"run_id": "str", **columns_of(record)}
    for kind, record in {"validations": Validation, "memory": Memory, "timers": Timer}.items()
}
