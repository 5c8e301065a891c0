"""The table of runs as people read it: the figures that are known, and the settings that vary."""

from dataclasses import dataclass, replace
from pathlib import PurePath

from megasweep.analysis.formats import number, plain
from megasweep.analysis.summary.tables import Row
from megasweep.sweeps.spec.layout import MESH_AXES

_AXES = (*MESH_AXES, "dtype", "fp8", "impl")


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    spec: str | None = None  # None for text
    scale: int = 1  # into the title's unit

    def text(self, row: Row) -> str:
        value = row.get(self.key)
        if value is None:
            return ""
        if self.key == "stand_in_kernels":
            return "stand-ins" if value else ""
        if self.key == "origin":
            return "/".join(PurePath(value).parts[-2:])
        text = number(value * self.scale, self.spec) if self.spec else plain(value)
        return text + _mark(self.key, row)


_FIGURES = (
    Column("rank", "Rank", "d"),
    Column("step_ms_median", "Step (ms)", "ms"),
    Column("step_ms_low", "95% interval", "ms"),
    Column("first_call_ms", "First call (ms)", "ms"),
    Column("pred_step_time_s", "Predicted step (ms)", ",.1f", scale=1000),
    Column("pred_step_time_error", "Step error", "+z.0%"),
    Column("speedup", "Speed\N{NON-BREAKING HYPHEN}up", ".2f"),
    Column("tokens_per_s_per_gpu", "Tokens/s/GPU", ",.0f"),
    Column("tflops_per_gpu", "TFLOP/s/GPU", ",.1f"),
    Column("mfu", "MFU", ".1%"),
    Column("peak_memory_mb", "Peak memory (MiB)", ",.0f"),
    Column("pred_peak_mem_gb", "Predicted memory (MiB)", ",.0f", scale=1024),
    Column("pred_peak_mem_error", "Memory error", "+z.0%"),
    Column("pred_fits", "Predicted to fit"),
    Column("final_loss", "Final loss", ".5f"),
    Column("val_loss", "Validation loss", ".5f"),
    Column("largest_loss_gap", "Largest loss gap", ".1e"),
)
_FULL_JOB = (
    Column("job_tokens", "Full job (tokens)", ",d"),
    Column("job_days", "Days", "3"),
    Column("job_gpu_hours", "GPU-hours", "3"),
    Column("job_cost", "Cost", "3"),
)


def _mark(key: str, row: Row) -> str:
    if key == "step_ms_low":
        return f" to {number(row['step_ms_high'], 'ms')}"
    if key == "rank" and row["tied"]:
        return " (tie)"
    if key == "peak_memory_mb" and row["peak_memory_is_early"]:
        return " or more"
    return " (emulated)" if key == "fp8" and row["fp8_emulated"] else ""


def figures_for(rows: list[Row]) -> list[Column]:
    figures = [c for c in _FIGURES if any(row[c.key] is not None for row in rows)]
    if all(row["device"] == "cpu" for row in rows):
        per_rank = (replace(c, title=c.title.replace("GPU", "rank")) for c in figures)
        figures = [column for column in per_rank if column.key != "tflops_per_gpu"]
    if all(row["dialect"] == "timing" for row in rows):
        figures = [replace(c, title=c.title.replace("Step", "Latency")) for c in figures]
    if not any(row["pred_fits"] or row["peak_memory_mb"] for row in rows):  # nothing to hold it to
        figures = [column for column in figures if column.key != "pred_peak_mem_gb"]
    return figures


def columns_for(rows: list[Row], *, with_full_job: bool = False) -> list[Column]:
    def varies(key: str) -> bool:
        # A recipe's own settings, and a named model's, say nothing new unless they were swept.
        section, dot, _ = key.partition(".")
        firsts: dict[object, object] = {}
        return any(
            firsts.setdefault(row.get(section) if dot else None, row.get(key)) != row.get(key)
            for row in rows
        )

    def setting(key: str) -> Column:
        is_whole = all(type(row.get(key)) in (int, type(None)) for row in rows)
        return Column(key, key, "d" if is_whole else None)

    keys = dict.fromkeys(key for row in rows for key in row)
    others = ["workload", "model", "hardware", "image", "parity", *(k for k in keys if "." in k)]
    return [
        Column("name", "Run"),
        Column("status", "Status"),
        *[Column("verdict", "Verdict")] * (len(rows) > 1 or rows[0]["dialect"] == "timing"),
        *[Column("origin", "Sweep")] * (len({row["name"] for row in rows}) < len(rows)),
        *[Column("group", "Group", "d")] * varies("group"),
        *map(setting, filter(varies, _AXES)),
        *[Column("stand_in_kernels", "Kernels")] * any(row["stand_in_kernels"] for row in rows),
        *figures_for(rows),
        *(c for c in _FULL_JOB if with_full_job and any(row[c.key] is not None for row in rows)),
        *[Column("last_iteration", "Last step", "d")] * varies("last_iteration"),
        *map(setting, filter(varies, others)),
    ]
