"""The collectives that an operation needs, derived from how its tensors are split.

Along one mesh axis a tensor is split, or whole on each rank, or a part of a sum on each rank.
The operation's work is divided along one dimension, which decides the state that it needs each
operand in and leaves its result in. A collective is what leads from one state to another.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from megasweep.sweeps.sharding.rules import DATA_AXES, Sharding, dimension
from megasweep.sweeps.sharding.tensors import Operation, Tensor

States = dict[str, str]  # by mesh axis: the logical axis that it splits, or one of these two
_WHOLE, _PARTIAL = "(whole)", "(partial)"
_STYLES = ("data", "sequence", "expert", "column", "row", "head", "feature")
_INWARDS = ("cp", "dp", "edp", "ep", "tp", "etp")  # the order of the steps into an operation


@dataclass(frozen=True)
class Collective:
    kind: str
    over: tuple[str, ...]  # the mesh axes of its group
    tensor: str  # going backward, this tensor's gradient, unless it is gathered `again`
    elements: int  # on one rank, before or after, whichever is more
    again: bool = False


@dataclass(frozen=True, kw_only=True)
class Traffic:
    parallelism: list[str]
    forward: list[Collective]
    backward: list[Collective]
    gradients: dict[str, list[Collective]]  # by weight: what sums its gradient, once a step
    working_shapes: dict[str, tuple[int, ...]]  # by tensor: as the operation itself sees it


def traffic_of(operation: Operation, sharding: Sharding) -> Traffic:
    work = _division_of_work(operation, sharding)
    forward: list[Collective] = []
    again: list[Collective] = []
    backward: list[Collective] = []
    gradients, shapes = {}, {}
    for operand in operation.operands:
        stored = sharding.splits(operand)
        needed = _states(operation, operand, work, _WHOLE)
        fetched = _steps(operand, stored, needed, sharding)
        forward += fetched
        if operation.regathers or operand.role == "weight":
            again += [replace(step, again=True) for step in fetched]
        left = _states(operation, operand, work, _PARTIAL)
        returned = _steps(operand, left, stored, sharding, outwards=True)
        if operand.role == "weight":
            gradients[operand.name] = returned
        elif operand.role == "activation":
            backward += returned
        shapes[operand.name] = sharding.local_shape(operand, needed)
    result, stored = operation.result, sharding.splits(operation.result)
    left, needed = (_states(operation, result, work, other) for other in (_PARTIAL, _WHOLE))
    styles = {_style(operation, mesh, divided) for mesh, divided in work.items()}
    return Traffic(
        parallelism=sorted(styles, key=_STYLES.index),
        forward=forward + _steps(result, left, stored, sharding, outwards=True),
        backward=_steps(result, stored, needed, sharding) + again + backward,
        gradients=gradients,
        working_shapes=shapes | {result.name: sharding.local_shape(result, needed)},
    )


def _division_of_work(operation: Operation, sharding: Sharding) -> dict[str, str]:
    """The dimension for each mesh axis. Weights go to the data, and data to the model's weights."""
    work = {}
    splits = {tensor: sharding.splits(tensor) for tensor in (*operation.operands, operation.result)}
    for mesh in _INWARDS:
        split = [operand for operand in operation.operands if mesh in splits[operand]]
        split.sort(key=lambda operand: (operand.role == "weight") == (mesh in DATA_AXES))
        staying = [t for t in split if (t.name, splits[t][mesh]) not in operation.whole]
        if axis := splits[operation.result].get(mesh):
            is_new = all(dimension(axis) not in map(dimension, t.axes) for t in operation.operands)
            if is_new or (split and not staying):  # each rank makes its share from whole operands
                staying = [operation.result]
        if staying:
            work[mesh] = dimension(splits[staying[0]][mesh])
    return work


def _states(operation: Operation, tensor: Tensor, work: Mapping[str, str], other: str) -> States:
    """Split with the work, or else `other`: whole if it is read, partial if it is written."""
    axes = {dimension(a): a for a in tensor.axes if (tensor.name, a) not in operation.whole}
    return {mesh: axes.get(divided, other) for mesh, divided in work.items()}


def _kind(before: str, after: str) -> str | None:
    if before in (after, _WHOLE):
        return None  # a rank takes its share of a whole tensor without asking anyone
    if before == _PARTIAL:
        return "all-reduce" if after == _WHOLE else "reduce-scatter"
    return "all-gather" if after == _WHOLE else "all-to-all"


def _steps(
    tensor: Tensor, start: States, end: States, sharding: Sharding, *, outwards: bool = False
) -> list[Collective]:
    def held(states: States) -> int:
        return math.prod(sharding.local_shape(tensor, states))

    steps: list[Collective] = []
    now = start
    for mesh in reversed(_INWARDS) if outwards else _INWARDS:
        before, now = now, now | {mesh: end.get(mesh, _WHOLE)}
        if kind := _kind(before.get(mesh, _WHOLE), now[mesh]):
            step = Collective(kind, (mesh,), tensor.name, max(held(before), held(now)))
            steps.append(_joined(steps.pop(), step) if steps and _joins(steps[-1], step) else step)
    return steps


def _joins(first: Collective, second: Collective) -> bool:
    """Megatron has one group for cp x dp, and one for etp x ep."""
    return first.kind == second.kind and {*first.over, *second.over} in (
        {"cp", "dp"},
        {"etp", "ep"},
    )


def _joined(first: Collective, second: Collective) -> Collective:
    over = ("cp", "dp") if "dp" in first.over + second.over else ("etp", "ep")
    return replace(first, over=over, elements=max(first.elements, second.elements))


def _style(operation: Operation, mesh: str, divided: str) -> str:
    if mesh in ("dp", "edp"):
        return "data"
    if divided in ("sequence", "experts"):
        return divided.removesuffix("s")
    if operation.kind in ("product", "lookup"):
        return "column" if divided in map(dimension, operation.result.axes) else "row"
    return "head" if divided == "heads" else "feature"
