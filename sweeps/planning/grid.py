"""Expand `gpus` and the axes into layouts, each with the reasons why it cannot run.

A value that the user gave always yields a layout. `auto` yields each size of tp and pp, so that the
plan can say why some fail, and for the other axes only the values that their rules accept.
`usual` yields one value: the best that its rules accept.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from megasweep.sweeps.arithmetic import divisors
from megasweep.sweeps.planning.axis_values import (
    automatic_values,
    implied_values,
    usual_values,
    written_layouts,
)
from megasweep.sweeps.rules import LayoutRule
from megasweep.sweeps.spec import stages
from megasweep.sweeps.spec.axis_flags import SPELLED_AXES, with_flags_deciding
from megasweep.sweeps.spec.layout import DEFAULTS, STEPS, Layout
from megasweep.sweeps.spec.settings import Parallel, Settings
from megasweep.sweeps.workloads.base import workload_of

Size = int | Literal["auto"]
Judged = tuple[Layout, tuple[str, ...]]  # with the reasons why it cannot run
# Takes a layout that is chosen up to some step. For each value that the user gave there, it yields
# the candidates, and how many of the valid ones to keep. None keeps them all.
_Choices = Callable[[Layout], Iterable[tuple[Sequence[Layout], int | None]]]
_KEYWORDS = {"auto": automatic_values, "usual": usual_values, "implied": implied_values}


def layouts(s: Settings, *, is_hopeless: bool = False) -> Iterator[Judged]:
    """Yield a point's layouts, with `parallel.layout=auto` still unwritten; see balancing.py.

    `is_hopeless` lists only a few, for a point that cannot run.
    """
    rules = workload_of(s).layout_rules()
    s = with_flags_deciding(s)

    def expanded(points: Iterable[Judged], choices: _Choices, step: str) -> Iterator[Judged]:
        """Keep the valid candidates, or else the first of those with the fewest reasons."""
        own_rules = rules.get(step, ())
        for at, known in points:
            for candidates, most in choices(at):
                judged = [_judged(s, one, known, own_rules) for one in candidates]
                valid = [] if is_hopeless else [point for point in judged if not point[1]]
                yield from valid[:most] or [min(judged, key=lambda point: len(point[1]))]

    def checked(points: Iterable[Judged], waiting: list[LayoutRule]) -> Iterator[Judged]:
        return (_judged(s, at, known, waiting) for at, known in points)

    points: Iterable[Judged] = [(Layout(gpus=1, dp=1, tp=1, pp=1), ())]
    waiting: list[LayoutRule] = []  # the rules of steps that choose nothing are asked in one pass
    for step in STEPS:
        if choices := _choices(s, step):
            points, waiting = expanded(checked(points, waiting), choices, step), []
        else:
            waiting += [rule for rule in rules.get(step, ()) if rule not in waiting]
    return checked(points, waiting)


def _judged(s: Settings, at: Layout, known: tuple[str, ...], rules: Sequence[LayoutRule]) -> Judged:
    for rule in rules:
        if (reason := rule(s, at)) and reason not in known:
            known += (reason,)
    return at, known


def _pinned(s: Settings) -> dict[str, Any]:
    """Return the later axes that have one given value, which the earlier choices must suit."""
    given = ((axis, s.axis_values(axis)) for axis in SPELLED_AXES if axis != "pipeline_layout")
    return {
        axis: values[0]
        for axis, values in given
        if len(values) == 1 and values[0] not in (DEFAULTS[axis], *_KEYWORDS)
    }


def _choices(s: Settings, step: str) -> _Choices | None:
    """Return None if the step's axes just keep their defaults."""
    pinned = _pinned(s)
    if step == "mesh":
        groups = _meshes(s.gpus, s.parallel)
        if pinned:
            groups = [tuple(at._replace(**pinned) for at in group) for group in groups]
        return lambda _: ((meshes, None) for meshes in groups)
    if step in pinned:
        return None
    return _stage_choices(s) if step == "stages" else _axis_choices(s, step)


@functools.lru_cache(maxsize=1024)
def _meshes(gpus: tuple[int, ...], axes: Parallel) -> list[tuple[Layout, ...]]:
    """List the meshes, grouped by tp and pp, so that a group differs only in an automatic cp."""
    found = []
    for world, *given in itertools.product(gpus, axes.dp or [None], axes.tp, axes.pp, axes.cp):
        filling = _filling(world, axes.sizes, *given)
        groups = [tuple(own) for _, own in itertools.groupby(filling, lambda at: (at.tp, at.pp))]
        found += groups or [(_as_given(world, *given),)]
    return list(dict.fromkeys(found))


def _filling(
    world: int, sizes: tuple[int, ...] | None, dp: Size | None, tp: Size, pp: Size, cp: Size
) -> Iterator[Layout]:
    def allowed(axis: Size | None, options: Iterable[int]) -> list[int]:
        if axis == "auto":
            return [size for size in options if sizes is None or size in sizes]
        return [size for size in options if axis in (None, size)]

    for mesh_tp in allowed(tp, divisors(world)):
        for mesh_pp in allowed(pp, divisors(world // mesh_tp)):
            rest = world // mesh_tp // mesh_pp
            for mesh_cp in allowed(cp, divisors(rest)):
                for mesh_dp in allowed(dp, [rest // mesh_cp]):
                    yield Layout(world, mesh_dp, mesh_tp, mesh_pp, cp=mesh_cp)


def _as_given(world: int, dp: Size | None, *others: Size) -> Layout:
    """Return the given sizes, for the rules to reject, if no choice of the rest fills `world`."""
    tp, pp, cp = (1 if size == "auto" else size for size in others)
    return Layout(world, dp if isinstance(dp, int) else None, tp, pp, cp=cp)


def implies_vpp(s: Settings) -> bool:
    """Whether something other than `parallel.vpp` may divide the stages into chunks."""
    is_written = any(s.axis_values("pipeline_layout"))
    return bool(is_written or stages.implied_vpp(1, s.megatron.args, 1) or stages.barred(s.model))


def _axis_choices(s: Settings, axis: str) -> _Choices | None:
    given = s.axis_values(axis)
    if given in ((), (DEFAULTS[axis],)):
        if axis != "vpp" or not implies_vpp(s):
            return None
        given = ("implied",)
    place = Layout._fields.index(axis)

    def choices(at: Layout) -> Iterator[tuple[list[Layout], int | None]]:
        before, after = at[:place], at[place + 1 :]
        for value in given:
            values = _KEYWORDS[value](axis, s, at) if value in _KEYWORDS else [value]
            candidates = [Layout._make((*before, one, *after)) for one in values]
            yield candidates, 1 if value == "usual" else None

    return choices


def _stage_choices(s: Settings) -> _Choices | None:
    firsts, lasts = s.parallel.first_stage_layers, s.parallel.last_stage_layers
    strings = s.axis_values("pipeline_layout")
    if not (firsts or lasts or strings):
        return None

    def choices(at: Layout) -> Iterator[tuple[list[Layout], int | None]]:
        for given in itertools.product(firsts or [None], lasts or [None]):
            splits = _splits(s.model.num_layers, at.pp, *given) if any(given) else [(None, None)]
            ends = [at._replace(first_stage_layers=a, last_stage_layers=b) for a, b in splits]
            for string in strings or [None]:
                texts = written_layouts(string, s, at)
                candidates = [end._replace(pipeline_layout=text) for text in texts for end in ends]
                yield candidates, 1 if string == "usual" and not any(given) else None

    return choices


@functools.lru_cache(maxsize=1024)
def _splits(
    layers: int, pp: int, first: Size | None, last: Size | None
) -> list[tuple[int | None, int | None]]:
    """List the end stages' sizes. `auto` keeps every stage within an even share plus one."""
    given = (None if first == "auto" else first, None if last == "auto" else last)
    most = max(layers // pp + 1, *(size or 0 for size in given))
    least = max(layers - most * (pp - 1), 1)
    options = [
        [None, *range(least, most + 1)] if end == "auto" and pp > 1 else [plain]
        for end, plain in zip((first, last), given, strict=True)
    ]
    by_shares: dict[tuple[int, ...], tuple[int | None, int | None]] = {}
    for a, b in itertools.product(*options):
        if (shares := stages.rank_shares(layers, pp, a, b)) and max(shares) <= most:
            by_shares.setdefault(tuple(shares), (a, b))
    return list(by_shares.values()) or [given]
