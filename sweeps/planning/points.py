"""Turn composed points into `Settings`. This is the one place where config becomes dataclasses."""

import functools
import re

from megasweep.sweeps.config.compose import Grid, Point
from megasweep.sweeps.config.trees import Tree
from megasweep.sweeps.config.validation import SECTIONS, TOP_LEVEL, validate
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.planning import filters
from megasweep.sweeps.planning.budgets import with_budget, without_rivals
from megasweep.sweeps.planning.grid import Judged, layouts
from megasweep.sweeps.planning.late_values import resolved
from megasweep.sweeps.rules import decides_layouts
from megasweep.sweeps.spec.axis_flags import overruled_axes
from megasweep.sweeps.spec.flag_homes import move_flags_home
from megasweep.sweeps.spec.hardware import detect_hardware
from megasweep.sweeps.spec.path_flags import with_absolute_paths
from megasweep.sweeps.spec.settings import ByKey, Settings
from megasweep.sweeps.workloads.loading import load_workload

_TRIED_PER_POINT = 10  # rejected and filtered layouts take time too
# A run always has these among its settings or its columns, and `auto` is filled in there.
_RECORDED = re.compile(
    r"(train|parallel|env|workload)\..*|model(\..*)?|gpus|dtype|impl|fp8|hardware"
)

Counted = tuple[Settings, list[Judged]]  # a point, and all of its layouts


def settings_of(point: Point) -> Settings:
    return _resolved(point)[1] if point.interpolated else _validated(point, point.config)


def config_of(point: Point) -> Tree:
    """Return the config with each interpolation as its runs read it."""
    return _resolved(point)[0]


def _resolved(point: Point) -> tuple[Tree, Settings]:
    return resolved(point, functools.partial(_filled, point), functools.partial(_validated, point))


def _filled(point: Point, config: Tree) -> Tree:
    """Give a config its names, and its automatic hardware and precision."""
    config = dict(config)
    for section in (*SECTIONS, "workload"):
        if not isinstance(config.get(section), dict):
            raise UsageError(
                f"{section} is a group of settings, not the value {config.get(section)!r}. In a "
                f"file, choose an option with `- override /{section}: NAME` under `defaults:`."
            )
    for section in ("model", "fp8", "hardware", "workload"):
        if config[section].get("name") is None:
            config[section] = {**config[section], "name": point.choices.get(section) or section}
    _fill_automatic_values(config)
    return config


def _validated(point: Point, config: Tree) -> Settings:
    # A key of the user's own is fine where an interpolation reads it; otherwise it is a typo.
    config = {k: v for k, v in config.items() if k in TOP_LEVEL or k not in point.interpolated}
    config = _filled(point, config)
    _place_supervisor_python(config)
    move_flags_home(config, point.overridden)
    if config.get("image") and isinstance(args := config["megatron"].get("args"), dict):
        # These enter the id, since an image once read relative paths from the sweep folder.
        config["megatron"] = {**config["megatron"], "args": with_absolute_paths(args)}
    workload = load_workload(config["workload"])
    config = without_rivals(config, point.overridden)
    swept = {key: value for key, value in point.swept.items() if not _RECORDED.fullmatch(key)}
    config = {"swept": ByKey(swept)} | config if swept else config
    settings = workload.settled(with_budget(validate(config | {"workload": workload})))
    for key, flag in overruled_axes(settings).items():
        if key in point.overridden:  # a file's value, such as an import's, gives way to the flag
            raise UsageError(f"{flag} contradicts {key}. Give only one of the two.")
    return settings


def _place_supervisor_python(config: Tree) -> None:
    launcher = config["launcher"]
    if (python := launcher.get("supervisor_python")) and launcher.get("name") != "slurm":
        raise UsageError(
            "launcher.supervisor_python needs launcher=slurm. "
            "On this machine, launcher.python chooses the ranks' interpreter."
        )
    if isinstance(python, str) and "/" in python:
        config["launcher"] = {**launcher, "supervisor_python": str(user_path(python))}


def _fill_automatic_values(config: Tree) -> None:
    hardware = config["hardware"]
    if hardware.get("device") == "auto":
        # Other workloads often do mean the CPU, and have always been given it.
        if (config["launcher"].get("name"), config["workload"]["name"]) == ("slurm", "megatron"):
            raise UsageError(
                "launcher=slurm needs hardware=, since this machine does not show what the nodes "
                "have. Name their GPU, such as hardware=h100, or use hardware=cpu."
            )
        given = {key: value for key, value in hardware.items() if value not in (None, "auto")}
        config["hardware"] = hardware = {**hardware, **detect_hardware(), **given}
    on_cpu = hardware.get("device") == "cpu"
    if config.get("dtype") == "auto":
        config["dtype"] = "fp32" if on_cpu else "bf16"
    if config.get("impl") == "auto":
        config["impl"] = "local" if on_cpu else "te"


def refuse_too_many(parts: list[Grid]) -> Counted:
    """Refuse a sweep with more than `max_points` runs, from a sample and before any run is made.

    Return the last point that was expanded. It is often the only one, and need not be redone.
    """
    limit = max(grid.limit for grid in parts)
    error = UsageError(
        f"The sweep has more than {limit:,} points. Narrow it, or raise the limit: max_points=N."
    )
    count = sum(grid.size for grid in parts)
    if count > limit:
        raise error
    for grid in parts:
        points, weight = grid.sample(decides_layouts)
        for settings in map(settings_of, points):
            count -= weight  # a point counts once, or once for each of its runs
            runs, judged = 0, []
            for layout, reasons in layouts(settings):
                judged.append((layout, reasons))
                runs += settings.repeats * (not reasons and filters.passes(settings, layout))
                if settings.layouts != "all":
                    runs = min(runs, settings.repeats * len(settings.gpus))
                if count + runs * weight > limit or len(judged) > limit * _TRIED_PER_POINT:
                    raise error
            count += max(runs, 1) * weight
    return settings, judged
