"""A run's parameters and tokens, and what the full job would take at its measured speed."""

import math
from dataclasses import fields

from pydantic import ValidationError

from megasweep.analysis.runs.measurements import LoadedRun, logged_batch
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.sharding.parameters import count_parameters
from megasweep.sweeps.spec.budget import JobCost
from megasweep.sweeps.spec.fields import large_count
from megasweep.sweeps.spec.model import Model, model_in
from megasweep.sweeps.spec.schedule import RAMP, STEP_SCHEDULE

_MODEL_KEYS = {f"model.{field.name}" for field in fields(Model)}
_TIED = "untie_embeddings_and_output_weights"


def checked_job(tokens: float | str | None, gpu_hour_price: float | None) -> int | None:
    """Check what the user says about the full job, and return its tokens."""
    if gpu_hour_price is not None and not 0 <= gpu_hour_price < math.inf:
        raise UsageError(f"A price of {gpu_hour_price} for a GPU-hour is not possible. Try 2.5.")
    try:
        return None if tokens is None else large_count(tokens)
    except ValueError as error:
        raise UsageError(f"A job of {tokens} tokens is not valid: {error}.") from None


def measure_job(loaded: LoadedRun, tokens: int | None, gpu_hour_price: float | None) -> None:
    """Write the figures into a measured record. The arguments replace the sweep's own."""
    run = loaded.record
    run.params, run.tokens = _parameters(loaded), _trained_tokens(loaded)
    if run.dialect == "timing":  # a call is no training step
        return
    run.job_tokens = tokens or run.job_tokens or _planned_tokens(loaded)
    run.gpu_hour_price = run.gpu_hour_price if gpu_hour_price is None else gpu_hour_price
    _rescale_prediction(loaded)
    if not run.job_tokens or not run.gpus:
        return
    if run.tokens_per_s_per_gpu:
        seconds = run.job_tokens / (run.tokens_per_s_per_gpu * run.gpus)
    elif run.step_ms_median and (step := _tokens_in_a_step(loaded)):
        seconds = run.job_tokens / step * run.step_ms_median / 1000
    else:
        return
    run.job_days, run.job_gpu_hours, run.job_cost = JobCost.of(
        seconds, run.gpus, run.gpu_hour_price
    )


def _rescale_prediction(loaded: LoadedRun) -> None:
    """Make the predicted figures those of the same job and price as the measured ones."""
    run, step = loaded.record, _tokens_in_a_step(loaded)
    if run.pred_step_time_s and run.job_tokens and run.gpus and step:
        seconds = run.pred_step_time_s * run.job_tokens / step
        run.pred_days, run.pred_job_gpu_hours, run.pred_cost = JobCost.of(
            seconds, run.gpus, run.gpu_hour_price
        )


def _parameters(loaded: LoadedRun) -> int | None:
    """Count from the model's shape, since the counts in a log depend on the layout."""
    run, arguments = loaded.record, loaded.arguments
    settings = {key: value for key, value in run.settings.items() if key in _MODEL_KEYS}
    if run.work is not None or arguments.size("decoder_num_layers"):
        return None
    if not run.is_planned:
        is_whole_dump = "world_size" in arguments.printed and run.dialect == "megatron"
        if not (is_whole_dump or _TIED in arguments.printed):
            return None  # whether the embeddings count once or twice is unknown
        settings.setdefault("model.vocab_size", arguments.size("padded_vocab_size"))
    try:
        return _in_range(count_parameters(model_in(settings, "logged")))
    except ValidationError:  # a size is missing, or garbled
        return None


def _size(loaded: LoadedRun, key: str) -> int | None:
    value = loaded.record.settings.get(key) or loaded.arguments.size(key.partition(".")[2])
    return value if isinstance(value, int) else None


def _tokens_in_a_step(loaded: LoadedRun) -> int:
    batch = _size(loaded, "train.global_batch_size") or logged_batch(loaded.launches)
    return (batch or 0) * (_size(loaded, "model.seq_length") or 0)


def _batch_grows(loaded: LoadedRun) -> bool:
    printed = (loaded.arguments.printed.get(flag, "None") for flag in (RAMP, STEP_SCHEDULE))
    return not all(text.startswith("None") for text in printed)


def _trained_tokens(loaded: LoadedRun) -> int | None:
    last = next((launch.steps for launch in reversed(loaded.launches) if launch.steps), None)
    if last is None or loaded.record.dialect == "timing":
        return None
    if (samples := last.value("consumed_samples", -1)) > 0:
        return _in_range(samples * (_size(loaded, "model.seq_length") or 0))
    steps = 0 if _batch_grows(loaded) else loaded.record.last_iteration or 0
    return _in_range(steps * _tokens_in_a_step(loaded))


def _planned_tokens(loaded: LoadedRun) -> int | None:
    if samples := loaded.arguments.size("train_samples"):
        return _in_range(samples * (_size(loaded, "model.seq_length") or 0))
    steps = _size(loaded, "train.train_iters") or loaded.launches[-1].train_iters or 0
    return None if _batch_grows(loaded) else _in_range(steps * _tokens_in_a_step(loaded))


def _in_range(count: float) -> int | None:
    """Return None for 0, which is unknown, and for what only a garbled line can give."""
    return int(count) if 0 < count < 2**63 else None
