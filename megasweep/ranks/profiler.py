"""Send the traces of Megatron's PyTorch profiler to the attempt's own folder."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.training import get_args, training

from .patching import Function, wrap

_PLACE_OF_GROUP = {"all_reduce": 2, "barrier": 0, "broadcast": 2}  # among the arguments


def install(device: str) -> None:
    if attempt := os.environ.get("MEGASWEEP_ATTEMPT"):
        wrap(training, "train", _tracing_into(f"{attempt}/torch_profile"))
    if device == "cpu":
        for name, place in _PLACE_OF_GROUP.items():
            wrap(dist, name, _naming_its_ranks(place))


def _tracing_into(folder: str) -> Function:
    """Megatron writes traces into tensorboard_dir, or since 0.17 into its ../torch_profile.

    Both are then this folder. TensorBoard's own writer has been made by now, and keeps its place.
    """

    def traced(train: Function, *args: Any, **kwargs: Any) -> Any:
        settings = get_args()
        given, settings.tensorboard_dir = settings.tensorboard_dir, folder
        try:
            return train(*args, **kwargs)
        finally:
            settings.tensorboard_dir = given

    return traced


def _naming_its_ranks(place: int) -> Function:
    """Unlike NCCL, gloo does not record a collective's ranks, which tell a stage's wait apart."""

    def named(collective: Function, *args: Any, **kwargs: Any) -> Any:
        group = args[place] if len(args) > place else kwargs.get("group")
        ranks: Sequence[int] = dist.get_process_group_ranks(group or dist.group.WORLD)
        with torch.profiler.record_function(f"collective of ranks {ranks}"):
            return collective(*args, **kwargs)

    return named
