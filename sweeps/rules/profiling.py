"""Rules for Megatron's profiler flags, several of which it would ignore without a word."""

from megasweep.sweeps.megatron.profiler_flags import FIRST_STEP, LAST_STEP
from megasweep.sweeps.spec.layout import Layout
from megasweep.sweeps.spec.settings import Settings


def _steps(s: Settings) -> tuple[int, int] | None:
    args = s.megatron.args
    start, end = args.get("profile_step_start"), args.get("profile_step_end")
    start, end = FIRST_STEP if start is None else start, LAST_STEP if end is None else end
    if args.get("profile") and isinstance(start, int) and isinstance(end, int):
        return start, end
    return None


def profiler_suits_the_device(s: Settings) -> str | None:
    args = s.megatron.args
    if not s.hardware.is_cpu:
        return None
    if args.get("profile") and not args.get("use_pytorch_profiler"):
        return (
            "megatron.args.profile alone is for nsys, which needs a GPU; on a CPU, add "
            "+megatron.args.use_pytorch_profiler=true"
        )
    if args.get("record_memory_history"):
        return "megatron.args.record_memory_history records a GPU's memory, and a CPU has none"
    return None


def profile_has_steps(s: Settings) -> str | None:
    if (steps := _steps(s)) and not 0 <= steps[0] < steps[1]:
        return (
            f"megatron.args.profile_step_start={steps[0]} must be 0 or more, and below "
            f"profile_step_end={steps[1]}"
        )
    return None


def profiler_is_started(s: Settings) -> str | None:
    args = s.megatron.args
    if args.get("use_pytorch_profiler") and not args.get("profile"):
        return "use_pytorch_profiler does nothing without +megatron.args.profile=true"
    if (steps := _steps(s)) and steps[0] > (last := s.train.train_iters):
        return f"profile_step_start={steps[0]} is after the last step, {last}, so nothing is traced"
    if steps and steps[1] > (last := s.train.train_iters):
        return f"profile_step_end={steps[1]} is after the last step, {last}, so no trace is written"
    return None


def profiler_outlasts_its_steps(s: Settings) -> str | None:
    """Unless it is torn down, CUPTI goes on hooking each launch of a kernel."""
    if not s.hardware.is_cpu and (steps := _steps(s)) and steps[1] < s.train.train_iters:
        return (
            "on a GPU, a profiler can also slow the steps after its trace, which are timed; trace "
            "the last steps, or leave out megatron.args.profile and use `megasweep profile`"
        )
    return None


def memory_history_leaves_no_time(s: Settings) -> str | None:
    if s.megatron.args.get("record_memory_history"):
        return (
            "record_memory_history writes a snapshot at every logged step, so the run gets no step "
            "time and no rank"
        )
    return None


def profiled_ranks_exist(s: Settings, at: Layout) -> str | None:
    given = s.megatron.args.get("profile_ranks")
    ranks = given if isinstance(given, list) else [given]
    if absent := [rank for rank in ranks if isinstance(rank, int) and not 0 <= rank < at.gpus]:
        return f"profile_ranks has {absent[0]}, and gpus={at.gpus} has no such rank to trace"
    return None
