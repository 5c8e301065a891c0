"""The one table that maps logical axes to mesh axes, and the local shapes that follow from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from megasweep.sweeps.errors import UsageError, choices
from megasweep.sweeps.sharding.tensors import Tensor

MeshAxes = tuple[str, ...]

# sp stands for tp where sequence parallelism is on, and otherwise for nothing.
RULES: Mapping[str, MeshAxes] = {
    "layers": ("pp",),
    "batch": ("dp",),
    "sequence": ("cp",),
    "residual_sequence": ("cp", "sp"),  # between the tensor-parallel regions
    "heads": ("tp",),
    "kv_heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "experts": ("ep",),
    "expert_mlp": ("etp",),
    "routed_tokens": ("edp", "ep", "etp"),  # still on the ranks that routed them
    "expert_tokens": ("edp",),
    "embed": (),  # of weights
    "activation_embed": (),
    "head_size": (),
    "position": (),
    "routes": (),  # the experts, as a router's choices
    "latent": (),
    "input_vocab": (),  # of an embedding that is not also an output layer, as in T5's encoder
}
# Axes that run along the same dimension as another, but are split in their own way.
_SAME_DIMENSION = {
    "residual_sequence": "sequence",
    "activation_embed": "embed",
    "kv_heads": "heads",
    "routes": "experts",
    "routed_tokens": "expert_tokens",
}
DATA_AXES = ("dp", "cp", "edp")  # their ranks work on different tokens with the same weights
_ON_EXPERT_GRID = {"dp": "edp", "cp": "edp", "tp": "etp"}
_EXPERT_AXES = ("etp", "ep", "edp")
_USERS_AXES = ("dp", "cp", "tp", "sp", *_EXPERT_AXES)


def dimension(axis: str) -> str:
    return _SAME_DIMENSION.get(axis, axis)


def is_on_expert_grid(tensor: Tensor) -> bool:
    return any(mesh in _EXPERT_AXES for axis in tensor.axes for mesh in RULES[axis])


def extended(additions: Mapping[str, object]) -> dict[str, MeshAxes]:
    """The table with a user's rules, which may split only what is not split yet."""
    table = dict(RULES)
    for axis, given in additions.items():
        if axis not in RULES:
            raise UsageError(f"sharding.{axis} is not a logical axis. {choices(axis, RULES)}")
        mesh_axes = _mesh_axes(given)
        if mesh_axes == RULES[axis]:
            continue
        if RULES[axis]:
            free = ", ".join(name for name, split in RULES.items() if not split)
            raise UsageError(
                f"{_spelled(axis, mesh_axes)} conflicts with the rule that maps {axis} to "
                f"{' x '.join(RULES[axis])}. A logical axis has one rule; these have none: {free}."
            )
        for mesh in mesh_axes:
            if mesh not in _USERS_AXES:
                problem = "splits only layers" if mesh == "pp" else "is not a mesh axis"
                raise UsageError(
                    f"{_spelled(axis, mesh_axes)}: {mesh} {problem}. {choices(mesh, _USERS_AXES)}"
                )
        if len(set(mesh_axes)) < len(mesh_axes):
            raise UsageError(f"{_spelled(axis, mesh_axes)} names a mesh axis twice. Name it once.")
        table[axis] = mesh_axes
    return table


def _mesh_axes(given: object) -> MeshAxes:
    if given is None:
        return ()
    return tuple(map(str, given)) if isinstance(given, list | tuple) else (str(given),)


def _spelled(axis: str, mesh_axes: MeshAxes) -> str:
    value = mesh_axes[0] if len(mesh_axes) == 1 else f"[{','.join(mesh_axes)}]"
    return f"sharding.{axis}={value}"


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """A table of rules on a mesh."""

    sizes: Mapping[str, int]  # of the mesh axes; one that is left out has size 1
    sp: bool = False
    table: Mapping[str, MeshAxes]

    def size(self, mesh_axes: MeshAxes) -> int:
        return math.prod(self.sizes.get(mesh, 1) for mesh in mesh_axes)

    def mesh_axes(self, axis: str, *, of_experts: bool = False) -> MeshAxes:
        named = ("tp" if m == "sp" else m for m in self.table[axis] if m != "sp" or self.sp)
        return tuple(dict.fromkeys(_ON_EXPERT_GRID.get(m, m) if of_experts else m for m in named))

    def splits(self, tensor: Tensor) -> dict[str, str]:
        """The logical axis that each mesh axis of more than one rank splits."""
        of_experts = is_on_expert_grid(tensor)
        found: dict[str, str] = {}
        for axis in tensor.axes:
            for mesh in self.mesh_axes(axis, of_experts=of_experts):
                if mesh in found:
                    raise UsageError(
                        f"{self._added(axis, found[mesh])} conflicts with another rule: {mesh} "
                        f"would split both {found[mesh]} and {axis} of {tensor.name}. "
                        "Choose another mesh axis."
                    )
                if mesh in _EXPERT_AXES and not of_experts:
                    raise UsageError(
                        f"{self._added(axis)}: {mesh} is an axis of the expert grid, and "
                        f"{tensor.name} is on the dense grid. Choose dp, cp or tp."
                    )
                found[mesh] = axis
        return {mesh: axis for mesh, axis in found.items() if self.sizes.get(mesh, 1) > 1}

    def local_shape(
        self, tensor: Tensor, splits: Mapping[str, str] | None = None
    ) -> tuple[int, ...]:
        """What one rank holds of it: by the table, or while it is split as `splits` says."""
        splits = self.splits(tensor) if splits is None else splits
        shape = []
        for axis, size in zip(tensor.axes, tensor.shape, strict=True):
            mesh_axes = tuple(mesh for mesh, split in splits.items() if split == axis)
            ranks = self.size(mesh_axes)
            is_copied = axis == "kv_heads" and ranks % size == 0  # several ranks share each
            if size % ranks and not is_copied:
                raise UsageError(
                    f"{self._added(axis) or 'The layout'} does not fit {tensor.name}: {axis}="
                    f"{size} is not divisible by {' x '.join(mesh_axes)}={ranks}. "
                    "Choose another size or mesh axis."
                )
            shape.append(max(size // ranks, 1))
        return tuple(shape)

    def _added(self, *axes: str) -> str:
        added = (axis for axis in axes if self.table[axis] != RULES[axis])
        return " with ".join(_spelled(axis, self.table[axis]) for axis in added)
