"""Expand `gpus` and the `parallel` axes into layouts, valid or not."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal

from megasweep.sweeps.settings import Layout, Parallel

Size = int | Literal["auto"]


@functools.cache
def divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


@functools.lru_cache(maxsize=1024)
def layouts(gpus: tuple[int, ...], axes: Parallel) -> list[Layout]:
    """Each combination of given values yields at least one layout, for the rules to judge."""
    found = []
    for world, dp, tp, pp in itertools.product(gpus, axes.dp or [None], axes.tp, axes.pp):
        meshes = list(_meshes(world, dp, tp, pp, axes.sizes)) or [_nearest(world, dp, tp, pp)]
        for (mesh_dp, mesh_tp, mesh_pp), sp in itertools.product(meshes, axes.sp):
            flags = (False, True)[: 1 + (mesh_tp > 1)] if sp == "auto" else (sp,)
            found += [Layout(gpus=world, dp=mesh_dp, tp=mesh_tp, pp=mesh_pp, sp=f) for f in flags]
    return list(dict.fromkeys(found))


def _meshes(
    world: int, dp: Size | None, tp: Size, pp: Size, sizes: tuple[int, ...] | None
) -> Iterator[tuple[int | None, int, int]]:
    def allows(axis: Size | None, size: int) -> bool:
        return axis in (None, size) or (axis == "auto" and (sizes is None or size in sizes))

    for mesh_tp in divisors(world):
        for mesh_pp in divisors(world // mesh_tp) if allows(tp, mesh_tp) else ():
            mesh_dp = world // mesh_tp // mesh_pp
            if allows(pp, mesh_pp) and allows(dp, mesh_dp):
                yield mesh_dp, mesh_tp, mesh_pp


def _nearest(world: int, dp: Size | None, tp: Size, pp: Size) -> tuple[int | None, int, int]:
    """The given sizes, when no choice of the others fills `world`. The rules reject it."""
    return (
        dp if isinstance(dp, int) else None,
        1 if tp == "auto" else tp,
        1 if pp == "auto" else pp,
    )
