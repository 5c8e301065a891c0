"""Evaluate `filter=`, which is a condition on a point's layout, settings and predictions."""

import functools
from collections.abc import Callable
from typing import Any

from megasweep.sweeps.config.conditions import Condition, Language, condition
from megasweep.sweeps.errors import UsageError, only_for_megatron
from megasweep.sweeps.prediction.predicted import Predictions
from megasweep.sweeps.spec.layout import AXIS_TYPES, Layout
from megasweep.sweeps.spec.settings import Settings

_WORD_AXES = [axis for axis, kind in AXIS_TYPES.items() if kind in (str, str | None)]
_VALUES: dict[str, Callable[[Settings, Layout], Any]] = {
    **{axis: lambda s, at, n=n: at[n] or 0 for n, axis in enumerate(Layout._fields)},
    **{axis: lambda s, at, axis=axis: getattr(at, axis) or "none" for axis in _WORD_AXES},
    "edp": lambda s, at: at.edp,
    "micro_batches": lambda s, at: at.micro_batches(s.train.global_batch_size),
    "gpus_per_node": lambda s, at: s.gpus_per_node,
    "nodes": lambda s, at: -(-at.gpus // s.gpus_per_node),
    "global_batch_size": lambda s, at: s.train.global_batch_size,
    "seq_length": lambda s, at: s.model.seq_length,
    "num_layers": lambda s, at: s.model.num_layers,
    "model": lambda s, at: s.model.name,
    "hardware": lambda s, at: s.hardware.name,
    "dtype": lambda s, at: s.dtype,
    "fp8": lambda s, at: s.fp8.label,
    "impl": lambda s, at: s.impl,
    "true": lambda s, at: True,
    "false": lambda s, at: False,
}
_PREDICTED = (
    *("pred_days", "pred_cost", "pred_gpu_hours", "pred_job_gpu_hours", "pred_step_time_s"),
    *("pred_peak_mem_gb", "pred_fits"),
)
_LANGUAGE = Language(
    key="filter",
    noun="filter",
    example="tp <= gpus_per_node",
    names=(*_VALUES, *_PREDICTED),
    words=(*_WORD_AXES, "model", "hardware", "dtype", "fp8", "impl", "pred_fits"),
)


def passes(s: Settings, at: Layout) -> bool:
    """A filter that reads predictions passes everything here, since only valid layouts have any."""
    if s.filter is None or is_predictive(s):
        return True
    wanted = _compiled(s.filter)
    return wanted.holds({name: _VALUES[name](s, at) for name in wanted.names})


def passing_as_predicted(
    s: Settings, valid: list[Layout], predictions: Predictions
) -> list[Layout]:
    """Apply a filter that reads predictions to valid layouts, whose stages are written out."""
    if s.filter is None or not is_predictive(s):
        return valid
    if not s.workload.is_predicted:
        raise only_for_megatron("A filter on predictions", s.workload.name)
    wanted, predict = _compiled(s.filter), predictions.of(s)

    def holds(at: Layout) -> bool:
        known = predict(at)
        values = {n: _VALUES[n](s, at) if n in _VALUES else known.get(n) for n in wanted.names}
        if unknown := [n for n in _PREDICTED if n in values and values[n] is None]:
            lacks_price = unknown[0] == "pred_cost" and "pred_days" in known
            raise UsageError(
                f"filter= reads {unknown[0]}, which is not known. "
                + ("Set hardware.gpu_hour_price." if lacks_price else " ".join(predictions.notes))
            )
        return wanted.holds(values)

    return list(filter(holds, valid))


def is_predictive(s: Settings) -> bool:
    return s.filter is not None and not set(_compiled(s.filter).names).isdisjoint(_PREDICTED)


@functools.cache  # by the text alone, which is quicker to look up for every layout
def _compiled(text: str) -> Condition:
    return condition(text, _LANGUAGE)
