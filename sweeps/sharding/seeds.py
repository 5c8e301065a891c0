"""The random streams of each rank, with the seeds that Megatron gives them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megasweep.sweeps.sharding.mesh import Mesh

_DENSE_AXES, _EXPERT_AXES = ("tp", "cp", "dp", "pp"), ("etp", "ep", "edp", "pp")


@dataclass(frozen=True, kw_only=True)
class Stream:
    name: str
    used_for: list[str]
    first_seed: int  # rank 0's
    steps: dict[str, int]  # what one step along a mesh axis adds to the seed
    equal_across: list[str]
    differs_across: list[str]
    seeds: list[int]  # by rank


@dataclass(frozen=True, kw_only=True)
class Seeds:
    streams: list[Stream]
    notes: list[str]


def seeds_of(
    mesh: Mesh, seed: int, args: Mapping[str, Any], *, sp: bool, moe: bool, shares_start: bool
) -> Seeds:
    """`args` is megatron.args."""
    base = {"pp": 100} | ({"dp": 10} if args.get("data_parallel_random_init") else {})
    uses = _uses(sp=sp, moe=moe, on_host=bool(args.get("use_cpu_initialization")))
    streams = [
        _stream(mesh, "default", seed, base, uses),
        _stream(mesh, "tensor-parallel", seed + 2718, {"tp": 1} | base, uses),
    ]
    if moe:
        streams.append(_stream(mesh, "expert", seed + 1024, {"etp": 1, "ep": 100} | base, uses))
    clashes = (_clash(mesh, stream) for stream in streams if stream.used_for)
    return Seeds(streams=streams, notes=[*_notes(mesh, args, shares_start), *filter(None, clashes)])


def _uses(*, sp: bool, moe: bool, on_host: bool) -> dict[str, str]:
    """The stream that each thing is drawn from."""
    uses = {
        "unsplit weights": "default",
        "split weights": "default" if on_host else "tensor-parallel",
        "attention dropout": "tensor-parallel",
        # Under sp the tp ranks hold different tokens here, so they must drop different places.
        "hidden dropout": "tensor-parallel" if sp else "default",
    }
    return uses | ({"experts' weights": "default" if on_host else "expert"} if moe else {})


def _stream(
    mesh: Mesh, name: str, first: int, steps: Mapping[str, int], uses: Mapping[str, str]
) -> Stream:
    sizes = mesh.sizes
    steps = {axis: step for axis, step in steps.items() if sizes[axis] > 1}
    places = map(mesh.coordinates, range(mesh.gpus))
    seeds = [first + sum(step * place[axis] for axis, step in steps.items()) for place in places]
    axes = [axis for axis in (_EXPERT_AXES if name == "expert" else _DENSE_AXES) if sizes[axis] > 1]
    equal = [
        a for a in axes if all(len({seeds[r] for r in group}) == 1 for group in mesh.groups(a))
    ]
    return Stream(
        name=name,
        used_for=[use for use, stream in uses.items() if stream == name],
        first_seed=first,
        steps=dict(steps),
        equal_across=equal,
        differs_across=[axis for axis in axes if axis not in equal],
        seeds=seeds,
    )


def _clash(mesh: Mesh, stream: Stream) -> str | None:
    """Megatron adds its offsets up, so ranks that should differ can meet on one seed."""
    places: dict[int, str] = {}
    for rank, seed in enumerate(stream.seeds):
        coordinates = mesh.coordinates(rank)
        place = ", ".join(f"{axis} {coordinates[axis]}" for axis in stream.steps)
        if places.setdefault(seed, place) != place:
            return (
                f"The {stream.name} stream should differ between ({places[seed]}) and ({place}), "
                f"but Megatron's offsets give both the seed {seed}."
            )
    return None


def _notes(mesh: Mesh, args: Mapping[str, Any], shares_start: bool) -> list[str]:
    if shares_start:
        notes = [
            "The shared starting checkpoint replaces the weights that these streams draw, so every "
            "layout starts from the same ones. It leaves the seeds alone: dropout still differs "
            "between layouts."
        ]
    elif args.get("use_cpu_initialization"):
        notes = ["Each rank draws whole weights on its CPU, and keeps its share of each."]
    else:
        notes = [
            "Each rank draws its own share of the weights, so another layout starts from other "
            "weights with the same seed. parity=true gives all layouts the same ones."
        ]
    if mesh.sizes["dp"] > 1 and args.get("data_parallel_random_init"):
        notes.append("Each dp rank drops its own places, and gets its weights from the first.")
    elif mesh.sizes["dp"] > 1:
        notes.append(
            "All dp ranks drop the same places of their different samples, unless "
            "megatron.args.data_parallel_random_init is set."
        )
    return notes
