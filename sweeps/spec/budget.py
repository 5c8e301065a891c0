"""The settings that give a job's length in tokens, and what such a job costs."""

from collections.abc import Container
from typing import NamedTuple

# These fields of `Train` are no flags of Megatron's. Each has the flags that it decides.
BUDGET_FIELDS = {
    "tokens": ("train_iters", "train_samples"),
    "tokens_per_parameter": ("train_iters", "train_samples"),
    "common_batch_size": (),
    "evals": ("eval_interval",),
    "eval_tokens": ("eval_iters",),
    "lr_wsd_decay_fraction": ("lr_wsd_decay_iters", "lr_wsd_decay_samples"),
}
LONG_DAYS = 1 / 24  # a shorter job's days are shown only on request


def has_budget(settings: Container[str]) -> bool:
    """Whether a run's flat settings give its length in tokens."""
    return "train.tokens" in settings or "train.tokens_per_parameter" in settings


class JobCost(NamedTuple):
    """Of the training steps alone. Start-up, evaluation and saving are extra."""

    days: float
    gpu_hours: float
    cost: float | None  # in the price's currency; None without a price

    @classmethod
    def of(cls, seconds: float, gpus: int, gpu_hour_price: float | None) -> "JobCost":
        gpu_hours = seconds * gpus / 3600
        cost = None if gpu_hour_price is None else gpu_hours * gpu_hour_price
        return cls(seconds / 86400, gpu_hours, cost)
