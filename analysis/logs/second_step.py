"""From Megatron 0.16 to 0.19, the second step's line holds the mean of the first two steps."""

import math
import re
from datetime import datetime

from megasweep.analysis.logs.launch import Launch

_LEAST_CONTRAST = 0.05  # of the step time; any less, and the clock's jitter would decide


def separate_second_step(launch: Launch) -> None:
    steps = launch.steps
    if len(steps) < 2 or steps["iteration"][1] != steps["iteration"][0] + 1:
        return
    first_ms, printed_ms = steps.value("step_ms", 0), steps.value("step_ms", 1)
    own_ms = 2 * printed_ms - first_ms
    by_version = re.match(r"0\.1[6-9]\.", str(launch.trainer.get("megatron")))
    if not (by_version or _clock_agrees(launch.first_stamps, own_ms, printed_ms)):
        return
    first_loss, loss = steps.value("loss", 0), steps.value("loss", 1)
    if not steps.value("skipped_iterations", 1) > 0:
        loss = 2 * loss - first_loss
    elif not steps.value("skipped_iterations", 0) > 0:
        loss = math.nan  # the line repeats the first step's loss
    steps.update(1, {"step_ms": round(own_ms, 1), "loss": loss})


def _clock_agrees(stamps: list[str], own_ms: float, printed_ms: float) -> bool:
    """Whether the time between the two lines is the step's own, and plainly not the printed one."""
    try:
        first, second = map(datetime.fromisoformat, stamps)
    except ValueError:
        return False
    clock_ms = (second - first).total_seconds() * 1000
    resolution_ms = 0 if "." in stamps[0] else 1000
    contrast = abs(own_ms - printed_ms)
    return (
        own_ms > 0
        and contrast > max(3 * resolution_ms, _LEAST_CONTRAST * printed_ms)
        and abs(clock_ms - own_ms) < contrast / 3
    )
