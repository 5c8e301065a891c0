from pathlib import Path

import pytest

import megasweep
from tests.helpers import arguments_dump, iteration_line

TORCH = {"profile": True, "use_pytorch_profiler": True}
RESUMED = "  successfully loaded checkpoint from /c [ t 1/1, p 1/1 ] at iteration 100\n"


def untimed(arguments, steps=range(1, 29), before=""):
    """The logged steps that are not timed, after the two of the warm-up."""
    lines = "".join(iteration_line(n, 1.0, of=steps[-1]) for n in steps)
    Path("a.log").write_text(arguments_dump(hidden_size=8, **arguments) + before + lines)
    logged = megasweep.load("a.log").steps[2:]
    return list(logged.iteration[~logged.timed])


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (TORCH, [9, 10, 11, 12, 13]),
        (TORCH | {"profile_step_start": 20, "profile_step_end": 21}, [19, 20, 21, 22]),
        (TORCH | {"profile_step_start": 0, "profile_step_end": 3}, [3, 4]),
        (TORCH | {"profile_step_start": 28, "profile_step_end": 90}, [27, 28]),
        (TORCH | {"profile_step_start": 80, "profile_step_end": 90}, []),
        (TORCH | {"profile": False}, []),
        (TORCH | {"use_pytorch_profiler": False}, [11, 12, 13]),
        ({"use_pytorch_profiler": True}, [9, 10, 11, 12, 13]),  # as Megatron-Bridge has it
        ({"use_nsys_profiler": True}, [11, 12, 13]),
        ({"record_memory_history": True}, list(range(3, 29))),
    ],
)
def test_profiled_steps_are_not_timed(arguments, steps):
    assert untimed(arguments) == steps


def test_a_line_that_covers_a_profiled_step_is_not_timed():
    profiled = TORCH | {"profile_step_start": 21, "profile_step_end": 30}
    assert untimed(profiled, range(5, 60, 5)) == [20, 25, 30, 35]


def test_only_pytorchs_profiler_starts_again_in_a_resumed_run():
    assert untimed(TORCH, range(101, 129), RESUMED) == [109, 110, 111, 112]
    assert untimed({"profile": True}, range(101, 129), RESUMED) == []
