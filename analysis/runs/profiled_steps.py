"""The steps that a profiler slowed down, from the arguments that a log shows."""

import math
from collections.abc import Iterator

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.launch import Launch
from megasweep.sweeps.megatron.profiler_flags import FIRST_STEP, LAST_STEP


def profiled_ranges(launch: Launch) -> Iterator[tuple[float, float]]:
    """Yield the first and last step of each such stretch, numbered as in the log."""
    arguments = Arguments(launch.arguments)
    if arguments.flag("record_memory_history"):  # the snapshot is written before each line
        yield 0, math.inf
    uses_torch = arguments.flag("use_pytorch_profiler")
    is_on = arguments.flag("profile")
    if is_on is None:  # Megatron-Bridge has a switch for each profiler, and none for both
        is_on = uses_torch or arguments.flag("use_nsys_profiler")
    if not is_on:
        return
    start, end = arguments.integer("profile_step_start"), arguments.integer("profile_step_end")
    start, end = FIRST_STEP if start is None else start, LAST_STEP if end is None else end
    if uses_torch:
        # Its schedule counts from the launch. It warms up for a step, and writes in the last one.
        yield launch.resumed_at + start - 1, launch.resumed_at + end
    else:
        yield start + 1, end
    yield end + 1, end + 1  # either is stopped after the line of step `end`
