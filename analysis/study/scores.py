"""The loss by which a finished run is compared with others."""

import math
from collections.abc import Collection
from enum import StrEnum

import numpy as np

from megasweep.analysis.runs.compared_run import ComparedRun

_LAST_SHARE = 0.1


class Measure(StrEnum):
    VALIDATION = "validation loss"
    TRAINING = "smoothed training loss"


def final_loss(run: ComparedRun, measure: Measure) -> float | None:
    """Return the loss at the run's last step, or None if it has no finite one of this kind."""
    loss = _last_validation(run) if measure == Measure.VALIDATION else _smoothed(run)
    return loss if loss is not None and 0 < loss < math.inf else None


def fair_measure(rivals: Collection[ComparedRun]) -> Measure:
    """Choose the validation loss only if all these finished runs took it on the same samples.

    Megatron validates on `eval_iters` batches, and each validation reads on from the last. The
    training loss needs no such care, since the last tenth of equal budgets holds as many tokens.
    """
    has_all = all(_last_validation(run) is not None for run in rivals)
    is_alike = len({_validation_samples(run) for run in rivals}) <= 1
    return Measure.VALIDATION if has_all and is_alike else Measure.TRAINING


def _last_validation(run: ComparedRun) -> float | None:
    ends = (None, run.last_iteration)
    found = [v.loss for v in run.validations if v.split == "validation" and v.iteration in ends]
    return found[-1] if found else None


def _validation_samples(run: ComparedRun) -> tuple[int | None, int]:
    """Return the samples in one validation, and how many validations there were."""
    arguments = run.arguments
    batch = arguments.get("eval_global_batch_size", "")
    batch = batch if batch.isdecimal() else str(run.settings.get("train.global_batch_size", 1))
    iterations = arguments.get("eval_iters", str(run.settings.get("train.eval_iters")))
    samples = int(batch) * int(iterations) if iterations.isdecimal() else None
    return samples, sum(v.split == "validation" for v in run.validations)


def _smoothed(run: ComparedRun) -> float | None:
    """Return the mean over the last tenth of the steps."""
    steps, losses = run.curve.iteration, run.curve.loss
    if not len(steps):
        return None
    last = losses[(steps > (1 - _LAST_SHARE) * steps[-1]) & ~np.isnan(losses)]
    return float(last.mean()) if len(last) else None
