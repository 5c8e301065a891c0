"""What a job of some tokens takes at a given speed. Start-up, evaluation and saving are extra."""

from typing import NamedTuple


class JobCost(NamedTuple):
    days: float
    gpu_hours: float
    cost: float | None  # in the price's currency; None without a price

    @classmethod
    def of(cls, seconds: float, gpus: int, gpu_hour_price: float | None) -> "JobCost":
        gpu_hours = seconds * gpus / 3600
        cost = None if gpu_hour_price is None else gpu_hours * gpu_hour_price
        return cls(seconds / 86400, gpu_hours, cost)
