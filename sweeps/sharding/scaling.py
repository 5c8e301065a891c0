"""The scaling state of FP8 and FP4 matrix products, by Transformer Engine's recipes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megasweep.sweeps.sharding.collectives import Traffic
from megasweep.sweeps.sharding.rules import Sharding
from megasweep.sweeps.sharding.tensors import Operation

# The rows and columns that one stored scale stands for: of a weight, and of other tensors.
_BLOCKS = {
    "blockwise": ((128, 128), (1, 128)),
    "mxfp8": ((1, 32), (1, 32)),
    "nvfp4": ((1, 16), (1, 16)),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str  # delayed, tensorwise, blockwise, mxfp8 or nvfp4
    amax_history_len: int
    tp_only: bool  # --tp-only-amax-red


@dataclass(frozen=True, kw_only=True)
class ScalingState:
    operation: str
    tensor: str  # input, weight or output gradient
    matrix: tuple[int, int]  # as it is multiplied on one rank; for experts, one expert's
    scale_shape: tuple[int, ...]
    amax_shape: tuple[int, ...] | None  # None where each block is scaled on its own
    amax_reduced_over: list[str]


def recipe_of(settings: Mapping[str, Any]) -> Recipe | None:
    """From a run's settings."""
    if not (name := settings.get("fp8.recipe")):
        return None
    return Recipe(
        name=name,
        amax_history_len=settings.get("fp8.amax_history_len", 1),
        tp_only=bool(settings.get("megatron.args.tp_only_amax_red")),
    )


def scaling_states(
    operation: Operation, traffic: Traffic, sharding: Sharding, recipe: Recipe
) -> list[ScalingState]:
    """For a linear layer of a transformer layer. The router is never quantized."""
    if operation.kind != "product" or "routes" in operation.weights[0].axes:
        return []
    source, weight = operation.operands[:2]
    rows, columns = traffic.working_shapes[weight.name][-2:]
    result = traffic.working_shapes[operation.result.name]
    if "experts" in weight.axes:
        tokens = _expert_tokens(operation, sharding)
    else:
        tokens = math.prod(result[:-1])
    # Shares that are quantized first and gathered afterwards need one scale between them.
    steps = (traffic.forward + traffic.backward) if operation.regathers else []
    gathered = {s.tensor: list(s.over) for s in steps if s.kind == "all-gather"}
    matrices = {
        "input": ((tokens, columns), gathered.get(source.name, [])),
        "weight": ((rows, columns), []),
        "output gradient": ((tokens, rows), gathered.get(operation.result.name, [])),
    }
    return [
        _state(operation.name, role, matrix, over, sharding, recipe)
        for role, (matrix, over) in matrices.items()
    ]


def _expert_tokens(operation: Operation, sharding: Sharding) -> int:
    (inner,) = (t for t in (operation.operands[0], operation.result) if "experts" in t.axes)
    return sharding.local_shape(inner)[inner.axes.index("expert_tokens")]


def _state(
    operation: str,
    role: str,
    matrix: tuple[int, int],
    gathered_over: list[str],
    sharding: Sharding,
    recipe: Recipe,
) -> ScalingState:
    scale: tuple[int, ...] = (1,)
    if recipe.name in _BLOCKS:
        block = _BLOCKS[recipe.name][role != "weight"]
        scale = tuple(-(-size // step) for size, step in zip(matrix, block, strict=True))
    amax: tuple[int, ...] | None = None
    over: list[str] = []
    if recipe.name == "delayed":
        stage = ("tp", "cp") if recipe.tp_only else ("tp", "cp", "dp")
        amax, over = (recipe.amax_history_len,), [a for a in stage if sharding.size((a,)) > 1]
    elif recipe.name in ("tensorwise", "nvfp4"):
        amax, over = (1,), gathered_over
    return ScalingState(
        operation=operation,
        tensor=role,
        matrix=matrix,
        scale_shape=scale,
        amax_shape=amax,
        amax_reduced_over=over,
    )
