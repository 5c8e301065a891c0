"""The predictions that a planned run carries, and the reasons why some are missing."""

import functools
from collections.abc import Callable
from typing import Any

from megasweep.sweeps.prediction.predictor import Prediction, Predictor, Predictors, capacity_gib
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.spec.budget import JobCost
from megasweep.sweeps.spec.layout import Layout
from megasweep.sweeps.spec.schedule import full_steps, job_steps
from megasweep.sweeps.spec.settings import Hardware, Settings

FITS_ORDER = {"yes": 0, None: 0, "borderline": 1, "no": 2}  # the surest first
_SPEEDS = ("peak_tflops", "memory_gb_s", "node_link_gb_s", "network_gb_s")


class Predictions:
    """One plan's predictors. Points that differ only in a seed or a learning rate share one."""

    def __init__(self) -> None:
        self._predictors = Predictors()
        self._remembered: dict[Predictor, Callable[[Layout], Prediction]] = {}

    def predictor(self, settings: Settings) -> Predictor:
        return self._predictors.of(Training.of_settings(settings), settings.hardware)

    def remembered(self, settings: Settings) -> Callable[[Layout], Prediction]:
        """Return `predict` with a cache, for weighing the same layouts at many learning rates."""
        predictor = self.predictor(settings)
        return self._remembered.setdefault(predictor, functools.cache(predictor.predict))

    def of(self, settings: Settings) -> Callable[[Layout], dict[str, Any]]:
        """Return a function from a valid layout of this point to its run's predicted fields."""
        predictor = self.predictor(settings)
        steps, of_the_job = full_steps(settings), job_steps(settings)
        return lambda layout: _fields(predictor, layout, steps, of_the_job)

    @property
    def notes(self) -> list[str]:
        predictors = self._predictors.values()
        notes = [note for predictor in predictors for note in _missing_constants(predictor.gpu)]
        if flags := sorted({flag for p in predictors for flag in p.training.not_modelled}):
            notes.append(not_modelled_note(flags))
        return list(dict.fromkeys(notes))


def _fields(
    predictor: Predictor, layout: Layout, steps: float, of_the_job: float
) -> dict[str, Any]:
    prediction = predictor.predict(layout)
    low, high = prediction.peak_interval_gib
    fields = {
        "usable_memory_gb": capacity_gib(predictor.gpu),
        "activation_factor": predictor.gpu.activation_factor,
        "pred_peak_mem_gb": prediction.peak_gib,
        "pred_peak_mem_gb_low": low,
        "pred_peak_mem_gb_high": high,
        "pred_fits": prediction.fits,
    }
    if prediction.time is None or predictor.gpu.is_cpu:
        return fields
    seconds, (low, high) = prediction.time.total, prediction.time_interval_s or (0, 0)
    job = JobCost.of(seconds * of_the_job, layout.gpus, predictor.gpu.gpu_hour_price)
    return fields | {
        "pred_step_time_s": seconds,
        "pred_step_time_s_low": low,
        "pred_step_time_s_high": high,
        "pred_step_parts_s": prediction.time._asdict(),
        "pred_gpu_hours": seconds * steps * layout.gpus / 3600,
        "pred_days": job.days,
        "pred_job_gpu_hours": job.gpu_hours,
        "pred_cost": job.cost,
    }


def _missing_constants(hardware: Hardware) -> list[str]:
    notes = []
    if hardware.is_cpu:
        notes.append("No step time is predicted on a CPU.")
    elif missing := [f"hardware.{key}" for key in _SPEEDS if not getattr(hardware, key)]:
        notes.append(f"No step time is predicted on {hardware.name}. Set {', '.join(missing)}.")
    if not hardware.memory_gb:
        notes.append(f"What fits on {hardware.name} is not known without hardware.memory_gb.")
    return notes


def not_modelled_note(flags: list[str]) -> str:
    return (
        f"The predictions leave out the effect of {', '.join(flags)}. If such a flag may save "
        "memory, a run is ruled out only by what it cannot save."
    )
