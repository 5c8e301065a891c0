"""Pause at the supervisor's rungs for its word, and save and end the run if it is pruned.

Between the rungs nothing is read or sent. Files are used and no signal, since torchrun kills its
ranks 30 seconds after one, whether or not they have saved.
"""

import functools
import json
import os
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training import get_args, training

from . import log
from .patching import Function, wrap

_LONGEST_WAIT_S = 60
_POLL_S = 0.005
# These make Megatron take a checkpoint's weights alone, or another step's.
_SWITCHES = ("--finetune", "--no-load-optim", "--no-load-rng")
_WITH_VALUE = ("--load", "--ckpt-step")


def install(arguments: list[str]) -> list[str]:
    """Return the arguments, changed to go on from where the run was pruned, if it was."""
    if not (folder := os.environ.get("MEGASWEEP_ATTEMPT")):
        return arguments
    attempt = Path(folder)
    checkpoint = attempt.parent / "pruned"
    if (rungs := attempt / "rungs.json").exists():
        hook = functools.partial(_ask, attempt, json.loads(rungs.read_text())["steps"], checkpoint)
        wrap(training, "checkpoint_and_decide_exit", hook)
    if not (checkpoint / "latest_checkpointed_iteration.txt").exists():
        return arguments
    kept = [
        word
        for before, word in zip(["", *arguments], arguments, strict=False)
        if word not in (*_SWITCHES, *_WITH_VALUE) and before not in _WITH_VALUE
    ]
    return [*kept, "--load", str(checkpoint)]


def _ask(
    attempt: Path, rungs: list[int], checkpoint: Path, decide: Function, *given: Any, **named: Any
) -> Any:
    args = get_args()
    iteration = args.curr_iteration + 1
    cause = [_answer(attempt / f"rung-{iteration}") if iteration in rungs else ""]
    if iteration in rungs:
        dist.broadcast_object_list(cause, src=0)
    if not cause[0]:
        return decide(*given, **named)
    if not (args.save and args.save == args.load and not args.finetune):  # it resumes by itself
        args.save = str(checkpoint)
    args.no_save_optim = args.no_save_rng = args.non_persistent_save_interval = None
    args.exit_interval = iteration  # on which Megatron saves and exits in its own way
    has_ended = decide(*given, **named)
    if log.is_rank_0():
        log.record("pruned", cause=cause[0])
    return has_ended


def _answer(file: Path) -> str:
    """Rank 0 is on the supervisor's node, so no shared file system delays the file."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while log.is_rank_0() and time.monotonic() < deadline:
        if file.exists():
            return file.read_text()
        time.sleep(_POLL_S)
    return ""
