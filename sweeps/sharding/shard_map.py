"""The sharding map of one block: its shapes, its collectives and its scaling state."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megasweep.sweeps.sharding.collectives import Collective, Traffic, traffic_of
from megasweep.sweeps.sharding.rules import DATA_AXES, Sharding
from megasweep.sweeps.sharding.scaling import Recipe, ScalingState, scaling_states
from megasweep.sweeps.sharding.tensors import Operation, Tensor


@dataclass(frozen=True, kw_only=True)
class MappedTensor:
    name: str
    axes: tuple[str, ...]
    mesh_axes: list[list[str]]  # that split each axis
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class MappedWeight(MappedTensor):
    each_step: list[Collective]  # of its gradient, and `again` of the weight after its update


@dataclass(frozen=True, kw_only=True)
class MappedOperation:
    name: str
    kind: str
    operands: list[str]
    result: str
    parallelism: list[str]
    forward: list[Collective]
    backward: list[Collective]


@dataclass(frozen=True, kw_only=True)
class MappedBlock:
    name: str
    weights: list[MappedWeight]
    activations: list[MappedTensor]
    operations: list[MappedOperation]
    scaling: list[ScalingState]


def mapped_block(
    name: str,
    operations: list[Operation],
    sharding: Sharding,
    *,
    recipe: Recipe | None,
    distributed_optimizer: bool,
) -> MappedBlock:
    traffic = {operation: traffic_of(operation, sharding) for operation in operations}
    activations: dict[str, Tensor] = {}
    for operation in operations:
        for tensor in (*operation.operands, operation.result):
            if tensor.role != "weight":
                activations.setdefault(tensor.name, tensor)
    return MappedBlock(
        name=name,
        weights=[
            MappedWeight(
                **vars(mapped_tensor(weight, sharding)),
                each_step=list(_each_step(flow, weight, distributed_optimizer)),
            )
            for operation, flow in traffic.items()
            for weight in operation.weights
        ],
        activations=[mapped_tensor(tensor, sharding) for tensor in activations.values()],
        operations=[_mapped_operation(operation, flow) for operation, flow in traffic.items()],
        scaling=[
            state
            for operation, flow in traffic.items()
            if recipe
            for state in scaling_states(operation, flow, sharding, recipe)
        ],
    )


def mapped_tensor(tensor: Tensor, sharding: Sharding) -> MappedTensor:
    splits = sharding.splits(tensor)
    return MappedTensor(
        name=tensor.name,
        axes=tensor.axes,
        mesh_axes=[[mesh for mesh in splits if splits[mesh] == axis] for axis in tensor.axes],
        global_shape=tensor.shape,
        local_shape=sharding.local_shape(tensor),
    )


def _mapped_operation(operation: Operation, traffic: Traffic) -> MappedOperation:
    return MappedOperation(
        name=operation.name,
        kind=operation.kind,
        operands=[operand.name for operand in operation.operands],
        result=operation.result.name,
        parallelism=traffic.parallelism,
        forward=traffic.forward,
        backward=traffic.backward,
    )


def _each_step(traffic: Traffic, weight: Tensor, distributed: bool) -> Iterator[Collective]:
    """The distributed optimizer updates a share on each rank, between two halves of the sum."""
    for step in traffic.gradients[weight.name]:
        if distributed and step.kind == "all-reduce" and step.over[0] in DATA_AXES:
            yield replace(step, kind="reduce-scatter")
            yield replace(step, kind="all-gather", again=True)
        else:
            yield step
