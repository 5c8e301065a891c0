"""Divide a step into compute, exposed communication, the pipeline's bubble, and the rest."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from megasweep.analysis.runs.timing import Floats
from megasweep.analysis.traces.kineto import Span, Timeline, Work


class StepParts(NamedTuple):
    """Milliseconds that add up to the step. What is unknown is None."""

    step_ms: float
    compute_ms: float | None = None
    communication_ms: float | None = None
    bubble_ms: float | None = None
    rest_ms: float | None = None


def measured_parts(timeline: Timeline) -> StepParts:
    """Divide the median step, since the trace may also hold one that evaluated or saved."""
    steps = sorted(timeline.steps.values(), key=lambda span: span.end - span.start)
    step = steps[(len(steps) - 1) // 2]
    spans = [np.frombuffer(timeline.spans[work]).reshape(-1, 2) for work in Work]
    # Each kind gets the time that it adds to those before it, so nothing counts twice.
    busy = [_covered_ms(np.concatenate(spans[: work + 1]), step) for work in Work]
    step_ms = (step.end - step.start) / 1000
    if not busy[Work.COMPUTE]:
        return StepParts(step_ms)
    return StepParts(step_ms, *np.diff([0, *busy, step_ms]).clip(min=0).tolist())


def _covered_ms(spans: Floats, within: Span) -> float:
    starts, ends = spans[np.argsort(spans[:, 0])].clip(*within).T
    reached = np.maximum.accumulate(np.concatenate([[within.start], ends]))[:-1]
    return float((ends - np.maximum(starts, reached)).clip(min=0).sum()) / 1000


def predicted_parts(seconds: Mapping[str, float]) -> StepParts:
    """Group the parts of a predicted `StepTime` as a trace shows them.

    There the optimizer's kernels are like any other, and one kernel both waits for another stage
    and receives from it. The prediction has no rest.
    """

    def ms(*parts: str) -> float:
        return 1000 * sum(seconds[part] for part in parts)

    return StepParts(
        ms(*seconds), ms("compute", "optimizer"), ms("tp", "cp", "ep", "dp"), ms("bubble", "pp")
    )
