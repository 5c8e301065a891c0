"""The search space: every valid way to run one job, narrowed where there are too many."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from megasweep.analysis.comparing.configurations import shapes_training
from megasweep.sweeps import rules
from megasweep.sweeps.arithmetic import divisors
from megasweep.sweeps.config.compose import Point, grids
from megasweep.sweeps.config.config_files import PRIMARY, config_errors, open_loader
from megasweep.sweeps.config.environment import EnvironmentReader
from megasweep.sweeps.config.overrides import to_hydra
from megasweep.sweeps.errors import UsageError, only_for_megatron
from megasweep.sweeps.planning import filters
from megasweep.sweeps.planning.balancing import Balancer
from megasweep.sweeps.planning.grid import layouts
from megasweep.sweeps.planning.plan import Plan, plan_settings
from megasweep.sweeps.planning.points import settings_of
from megasweep.sweeps.planning.short_runs import pinned, shortened
from megasweep.sweeps.prediction.predicted import Predictions
from megasweep.sweeps.prediction.predictor import Predictor
from megasweep.sweeps.prediction.training import Training
from megasweep.sweeps.spec.layout import (
    DEFAULTS,
    MESH_AXES,
    RELEASED_AXES,
    Layout,
    config_key,
    setting_name,
)
from megasweep.sweeps.spec.naming import layout_name, varying_keys
from megasweep.sweeps.spec.records import digest
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.workloads import scope
from megasweep.tuning.surrogate import Candidate, candidate_of

_PRECISIONS = ("fp32", "bf16", "fp16")
_MOST_VALUES = 4
_COMFORTABLE = 20_000  # this many layouts take a few seconds to predict
_MOST_LOCAL_EXPERTS = 32  # with more on a rank, each gets too few tokens to fill the GPU
_SHORTEST_PART = 2048  # of a sequence, below which cp only adds communication
_OVERLAPS = ("overlap_grad_reduce", "overlap_param_gather")


class Option(NamedTuple):
    settings: Settings  # the user's own, at full length
    layout: Layout
    traits: tuple[str, ...]  # its other swept settings, as overrides

    @property
    def name(self) -> str:
        axes = self.layout._asdict()
        parts = [layout_name(axes), f"mbs{axes.pop('micro_batch_size')}"]
        parts += [
            axis if value is True else f"{setting_name(axis)}={value}"
            for axis, value in axes.items()
            if axis not in MESH_AXES and value != DEFAULTS[axis]
        ]
        return " ".join([*parts, *self.traits])

    @property
    def precision_order(self) -> tuple[bool, int]:
        """A sort key that puts the highest precision first, which the others are judged against."""
        return self.settings.fp8.recipe is not None, _PRECISIONS.index(self.settings.dtype)


@dataclass(frozen=True)
class Space:
    options: list[Option]
    candidates: list[Candidate]  # one for each option
    sample: Plan  # a short run of each point, for the checks before a launch
    cuts: list[str]  # the overrides that brought the default space down to size

    @property
    def out(self) -> Path:
        return self.sample.out

    @property
    def job(self) -> Settings:
        """The first option's settings, from which to read what all options share."""
        return self.options[0].settings

    def overrides(self, index: int) -> list[str]:
        """Return the overrides that, added to the job's own, make an option a sweep's only run."""
        _, layout, traits = self.options[index]
        axes = (
            f"{config_key(axis)}={_text(value)}"
            for axis, value in layout._asdict().items()
            if axis not in ("gpus", "dp") and axis in self._used_axes
        )
        return [*axes, *traits]

    @cached_property
    def _used_axes(self) -> set[str]:
        """The axes on which at least one option differs from the default."""
        columns = zip(*(option.layout for option in self.options), strict=True)
        return {
            axis
            for axis, values in zip(Layout._fields, columns, strict=True)
            if axis == "micro_batch_size" or set(values) != {DEFAULTS.get(axis)}
        }

    def short_plan(self, index: int, repeat: int) -> Plan:
        """Plan the short run that times an option. Each repeat has the next seed."""
        settings, layout, _ = self.options[index]
        return self._plan(pinned(shortened(settings, settings.tune.steps, repeat), layout))

    def full_plan(self, index: int) -> Plan:
        settings, layout, _ = self.options[index]
        return self._plan(pinned(settings, layout))

    def _plan(self, settings: Settings) -> Plan:
        planned = plan_settings([replace(settings, out=str(self.out))])
        planned.require_runs()
        return planned


def space_of(
    overrides: Sequence[str], *, config_dir: str | None = None, config_name: str = PRIMARY
) -> Space:
    lines = [to_hydra(line) for line in overrides]
    typed = {line.lstrip("+~").partition("=")[0] for line in lines}
    points, is_default = _points(lines, "parallel" in typed, config_dir, config_name)
    if other := next((s.workload for s in points if not s.workload.is_predicted), None):
        raise only_for_megatron("tune", other.name)
    environments = EnvironmentReader()
    flat = [_flat(settings, environments) for settings in points]
    varying = [key for key in varying_keys(flat) if not _follows_recipe(key, flat)]
    _require_one_job(points, flat, varying)
    found: dict[tuple[Layout, tuple[str, ...]], Option] = {}
    predictors: dict[tuple[str, ...], Predictor] = {}
    firsts, cuts, predictions = [], [], Predictions()
    for settings, own in zip(points, flat, strict=True):
        traits = tuple(f"{key}={_text(own[key])}" for key in varying if key in own)
        most = settings.max_points
        if is_default:
            valid, taken = _narrowed(settings, typed, len(points))
            cuts += taken
        else:
            valid = _valid(settings, most)
        predictors.setdefault(traits, Predictor(Training.of_settings(settings), settings.hardware))
        valid = valid and Balancer(settings, predictors[traits]).balanced(valid)
        valid = valid and filters.passing_as_predicted(settings, valid, predictions)
        for layout in valid or ():
            found.setdefault((layout, traits), Option(settings, layout, traits))
        if valid is None or len(found) > most:
            raise _too_many(most)
        firsts += [pinned(shortened(settings, settings.tune.steps), layout) for layout in valid[:1]]
    # The planner says why nothing can run, refuses what cannot vary, and names a folder.
    planned = plan_settings(firsts or points)
    planned.require_runs()
    if not points[0].out:
        name = f"tune-{planned.out.name.rpartition('-')[0]}-{_digest(planned, points)}"
        planned = replace(planned, out=planned.out.with_name(name))
    candidates = [candidate_of(predictors[traits], layout, traits) for layout, traits in found]
    return Space(list(found.values()), candidates, planned, list(dict.fromkeys(cuts)))


def _valid(settings: Settings, most: int) -> list[Layout] | None:
    """Return the valid layouts, or None if there are more than `most`."""
    if any(rules.setting_reasons(settings)):
        return []
    # An overlap that is `auto` is on wherever it can be. The grid lists on after off, so on stays.
    on: dict[str, Any] = {axis: True for axis in _OVERLAPS if _is_auto(settings, axis)}
    if not settings.filter:  # then nothing can prefer off, and it need not be listed
        settings = settings.with_axes(**dict.fromkeys(on, ("usual",)))
    valid: dict[Layout, Layout] = {}
    for layout, reasons in layouts(settings):
        if not reasons and filters.passes(settings, layout):
            valid[layout._replace(**on)] = layout
            if len(valid) > most:
                return None
    return list(valid.values())


def _narrowed(
    settings: Settings, typed: Collection[str], points: int
) -> tuple[list[Layout] | None, list[str]]:
    """Return the layouts, and the overrides that cut them down to a comfortable number.

    The keys in `typed` were on the command line, so they are not cut. That number of layouts is
    divided among all the `points` of the search.
    """
    comfortable, taken = min(settings.max_points, _COMFORTABLE) // points, dict[str, str]()
    valid, given = _valid(settings, comfortable), settings
    for axis, values in _cuts(given):
        key, is_open = config_key(axis), given.axis_values(axis) in (("auto",), ("usual",))
        if valid is None and values and is_open and key not in typed:
            fewer = settings.with_axes(**{axis: values})
            if (left := _valid(fewer, comfortable)) != []:
                settings, valid = fewer, left
                taken[key] = f"{key}={','.join(map(_text, values))}"
    return _valid(settings, settings.max_points) if valid is None else valid, [*taken.values()]


def _cuts(s: Settings) -> list[tuple[str, tuple[Any, ...]]]:
    """List fewer values for some axes, first those that are least likely to lose the winner."""
    sizes = [n for n in divisors(s.gpus[0]) if n in (s.parallel.sizes or (n,))]
    experts = s.model.num_experts or 0
    is_sparse, is_dense = bool(experts), not experts
    return [
        ("distributed_optimizer", (True,)),
        ("tp", tuple(n for n in sizes if n <= max(s.gpus_per_node, 8))),
        ("fsdp", ("none", "optim_grads_params")),
        ("dispatcher", ("usual", "alltoall") * is_sparse),  # the image may lack the usual one
        # Fused attention leaves selective little to save, but in the layers with experts.
        ("recompute", ("none", "full") * is_dense),
        ("micro_batch_size", (1, 2, 4, 8)),
        ("cp", tuple(n for n in sizes if n <= 8)),
        ("ep", tuple(n for n in sizes if n <= experts <= n * _MOST_LOCAL_EXPERTS)),
        ("cp", tuple(n for n in sizes if n * _SHORTEST_PART <= s.model.seq_length or n == 1)[:4]),
        ("micro_batch_size", (1, 2)),
        ("sp", ("usual",)),
        ("ep_overlap", ("usual",) * is_sparse),
        ("fsdp", ("none",)),
        ("recompute_modules", (None,)),
        ("pipeline_layout", (None,)),
    ]


def _is_auto(settings: Settings, axis: str) -> bool:
    return settings.axis_values(axis) == ("auto",)


def _digest(sample: Plan, points: list[Settings]) -> str:
    """Hash the job and its axes, but not the budget, which may be raised to carry on."""
    axes = sorted(map(_axes_text, points))
    return digest(sorted(run.id for run in sample.runs), axes)[:6]


def _axes_text(s: Settings) -> str:
    """Spell out the axes. A later one counts only with given values, so old folders carry on."""
    text = repr((s.parallel, s.train.micro_batch_size, s.filter))
    for axis in DEFAULTS.keys() - RELEASED_AXES:
        default = None if DEFAULTS[axis] is None else (DEFAULTS[axis],)
        for given in (default, ("auto",), ("usual",)):
            text = text.replace(f" {setting_name(axis)}={given},", "")
    return text


def _points(
    lines: list[str], has_option: bool, config_dir: str | None, config_name: str
) -> tuple[list[Settings], bool]:
    """Compose the points, and say whether they have the default search space, parallel=tune."""

    def composed(lines: list[str]) -> Iterator[Point]:
        parts = grids(open_loader(config_dir), config_name, lines)
        if sum(grid.size for grid in parts) > (limit := max(grid.limit for grid in parts)):
            raise _too_many(limit)
        return (point for grid in parts for point in grid.points())

    with config_errors():
        if not has_option and next(composed(lines)).choices.get("parallel") == "auto":
            lines = ["parallel=tune", *lines]
        points = list(composed(lines))
        return list(map(settings_of, points)), points[0].choices.get("parallel") == "tune"


def _too_many(limit: int) -> UsageError:
    return UsageError(
        f"The search has more than {limit:,} layouts. Fix an axis, such as parallel.cp=1, bound "
        "them with parallel.sizes=[1,2,4,8], or raise the limit: max_points=N."
    )


def _flat(settings: Settings, environments: EnvironmentReader) -> dict[str, Any]:
    """Flatten the settings by config key, without the axes or the launcher, which cannot vary."""
    options = {
        "model": settings.model.name,
        "hardware": settings.hardware.name,
        **{
            key: getattr(settings, key)
            for key in ("dtype", "impl", "parity", "image", "job_tokens")
        },
        "fp8": settings.fp8.label,
        "preset": settings.preset.name,
    }
    sections = {
        **{key: asdict(getattr(settings, key)) for key in ("model", "hardware", "data")},
        "train": scope.without(vars(settings.train), "micro_batch_size"),
        "tune": settings.tune,
        "fp8": scope.without(settings.fp8.in_effect, "format", "recipe"),
        "megatron": settings.megatron,
        "env": environments.read(settings.env).public,
    }
    return options | scope.flat(sections)


def _follows_recipe(key: str, flat: list[dict[str, Any]]) -> bool:
    """Return whether a key varies only because some recipes lack it, as fp8.margin does."""
    return key.startswith("fp8.") and len({own[key] for own in flat if key in own}) == 1


def _text(value: object) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _require_one_job(points: list[Settings], flat: list[dict[str, Any]], keys: list[str]) -> None:
    varied = {"gpus": [gpus for settings in points for gpus in settings.gpus]} | {
        key: [own.get(key) for own in flat]
        for key in keys
        if shapes_training(key) or key.startswith(("hardware", "train.", "tune.", "parity", "job_"))
    }
    for key, given in varied.items():
        if len(values := list(dict.fromkeys(map(_text, given)))) > 1:
            shown = ", ".join(values[:_MOST_VALUES]) + ", ..." * (len(values) > _MOST_VALUES)
            raise UsageError(
                f"tune compares ways to run one job, and {key} has several values: {shown}. "
                "Tune each on its own, or compare them with `megasweep run`. With an interval(), "
                "tune searches for the lowest loss."
            )
    if points[0].tune.seed:
        raise UsageError("tune.seed is only for a search for loss, which needs an interval().")
    if chosen := next((s.layouts for s in points if s.layouts != "all"), None):
        raise UsageError(f"tune measures the layouts that layouts={chosen} predicts. Leave it out.")
    if any(settings.repeats > 1 for settings in points):
        raise UsageError("tune repeats only its finalists. Use tune.repeats in place of repeats.")
    if any(settings.rehearse or settings.launcher.dry_run for settings in points):
        raise UsageError(
            "tune needs real times, so it has no rehearsal or dry run. "
            "`megasweep plan parallel=tune ...` lists the layouts."
        )
