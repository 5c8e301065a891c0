"""The mesh written out: every rank, and every group that Megatron communicates in."""

from dataclasses import dataclass

from megasweep.sweeps.sharding.mesh import Mesh

_DENSE_GROUPS = (("tp",), ("cp",), ("dp",), ("cp", "dp"), ("pp",))
_EXPERT_GROUPS = (("etp",), ("ep",), ("etp", "ep"), ("edp",))


@dataclass(frozen=True, kw_only=True)
class Groups:
    """All groups along some axes."""

    axes: tuple[str, ...]
    size: int
    crossing_nodes: int  # how many of the groups do
    ranks_sharing_node: int  # of a group; the fewest, where that varies
    ranks: list[list[int]]


@dataclass(frozen=True, kw_only=True)
class Placement:
    nodes: int
    gpus_per_node: int
    grids: dict[str, dict[str, int]]  # the sizes of each grid's axes, innermost first
    ranks: list[dict[str, int]]  # rank, node and a coordinate for each axis
    groups: list[Groups]


def placement_of(mesh: Mesh, *, moe: bool) -> Placement:
    grids = {"dense": mesh.dense} | ({"expert": mesh.expert} if moe else {})
    return Placement(
        nodes=mesh.node(mesh.gpus - 1) + 1,
        gpus_per_node=mesh.gpus_per_node,
        grids={name: dict(zip(g.axes, g.sizes, strict=True)) for name, g in grids.items()},
        ranks=[
            {"rank": rank, "node": mesh.node(rank)}
            | (mesh.coordinates(rank) if moe else mesh.dense.coordinates(rank))
            for rank in range(mesh.gpus)
        ],
        groups=[_groups(mesh, axes) for axes in _DENSE_GROUPS + _EXPERT_GROUPS * moe],
    )


def _groups(mesh: Mesh, axes: tuple[str, ...]) -> Groups:
    groups = mesh.groups(*axes)
    return Groups(
        axes=axes,
        size=len(groups[0]),
        crossing_nodes=sum(mesh.node(ranks[0]) != mesh.node(ranks[-1]) for ranks in groups),
        ranks_sharing_node=mesh.ranks_sharing_node(*axes),
        ranks=groups,
    )
