"""What a reader has to know about a table of runs, in the same words wherever it is shown."""

from collections.abc import Iterable

STAND_IN_KERNELS = (
    "Runs with impl=te on a CPU use stand-in kernels: Transformer Engine's Python is real, but its "
    "GPU kernels do not run. Their losses do not vouch for those kernels, and their times say "
    "nothing about a GPU."
)
NO_DISTRIBUTED_OPTIMIZER = (
    "Layouts with dp > 1 are ranked without the distributed optimizer, so each replica holds all "
    "of the optimizer's state, and dp looks worse than it is in practice. preset=throughput turns "
    "it on, with the other settings that people train with."
)
PROFILED_COPY = "A run that only repeats another under a profiler has no rank."


def stand_in_notices(uses_stand_ins: Iterable[bool]) -> list[str]:
    """Return the notice about stand-in kernels if any of the runs used them."""
    return [STAND_IN_KERNELS] if any(uses_stand_ins) else []
