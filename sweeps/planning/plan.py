"""From overrides to a plan: everything that happens before anything is written.

`plan` and `plan_settings` list the steps, and the functions below them follow in that order.
"""

import functools
import gc
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megasweep.sweeps.config.compose import grids
from megasweep.sweeps.config.config_files import PRIMARY, config_errors, open_loader
from megasweep.sweeps.config.environment import Environment, EnvironmentReader
from megasweep.sweeps.config.hydra_state import own_hydra
from megasweep.sweeps.config.overrides import to_hydra
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.megatron.profiler_flags import refuse_shared_snapshots, with_own_snapshot
from megasweep.sweeps.planning import filters
from megasweep.sweeps.planning.balancing import Balancer
from megasweep.sweeps.planning.budgets import unequal_batches
from megasweep.sweeps.planning.choosing import chosen_layouts, training_key
from megasweep.sweeps.planning.earlier_defaults import (
    NOTICE,
    folders_begun_earlier,
    with_earlier_defaults,
)
from megasweep.sweeps.planning.grid import Judged, layouts
from megasweep.sweeps.planning.late_values import with_own_values
from megasweep.sweeps.planning.nearest import nearest
from megasweep.sweeps.planning.points import Counted, refuse_too_many, settings_of
from megasweep.sweeps.planning.result import Plan, Validation
from megasweep.sweeps.planning.tracking import tracking_warnings, with_trackers
from megasweep.sweeps.prediction.predicted import Predictions
from megasweep.sweeps.spec.datasets import read_blend
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.launch_values import differs_by_run
from megasweep.sweeps.spec.layout import BALANCED, Layout
from megasweep.sweeps.spec.naming import named, varying_keys
from megasweep.sweeps.spec.path_flags import loads_other_checkpoint
from megasweep.sweeps.spec.records import Job, Rejected, Run, digest
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.spec.sources import forget_sources, sources_read
from megasweep.sweeps.spec.trainer import find_trainer
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.sweeps.workloads.base import workload_of
from megasweep.sweeps.workloads.program_runs import program_run

__all__ = ["Plan", "Validation", "plan", "plan_settings"]

_SAME_IN_ALL_POINTS = ("out", "launcher", "sharding", "skip_oversized", "validate", "tracking")


@own_hydra()  # which also keeps two threads from planning at once
def plan(
    overrides: Sequence[str], *, config_dir: str | None = None, config_name: str = PRIMARY
) -> Plan:
    """Plan overrides as people type them, such as `["model=gpt_126m", "gpus=1,2"]`."""
    loader, lines = open_loader(config_dir), [to_hydra(line) for line in overrides]
    read_blend.cache_clear()  # the data and the checkout may have changed since the last plan
    find_trainer.cache_clear()
    forget_sources()
    with config_errors(), _without_garbage_collection():
        # 1. Compose a config for each point of the sweep, and turn it into `Settings`.
        parts = grids(loader, config_name, lines)
        counted = refuse_too_many(parts)
        points = [settings_of(point) for grid in parts for point in grid.points()]
        planned = plan_settings(points, counted)
        planned = _with_earlier_defaults(planned, points) or planned
    warnings = dict.fromkeys(text for grid in parts for text in grid.warnings())
    warnings |= dict.fromkeys(tracking_warnings(points[0]))
    return replace(planned, config_warnings=[*warnings, *planned.config_warnings])


def plan_settings(
    given: Iterable[Settings], counted: Counted | None = None, starts_from: Settings | None = None
) -> Plan:
    """Plan composed points. If given, the trainer of `starts_from` makes all their starts."""
    points = list(given)
    first = points[0]
    # 2. Check what the points have to share, and set their secrets apart.
    environments, secrets = _check_shared_settings(points)
    # 3. Expand each point's axes into layouts, and apply the rules, the filter and `layouts=`.
    predictions = Predictions()
    expanded = [_expand(settings, counted, predictions) for settings in points]
    expanded = _with_chosen_layouts(expanded, environments, predictions)
    if any(settings.late_values for settings in points):
        expanded = [own for point in expanded for own in _one_for_each_run(point, predictions)]
        environments, secrets = _check_shared_settings([point.settings for point in expanded])
    # 4. Make a run of each valid layout and seed, with its id, command line and predictions.
    made = _make_runs(expanded, environments, starts_from, predictions)
    # 5. Choose the sweep folder, and give each run its paths there and its name.
    folder = SweepFolder(user_path(first.out or _default_out(first, made.runs)))
    _refuse_shared_saves(made.runs.values())
    refuse_shared_snapshots(made.runs.values())
    lost = _lost_to_the_filter(expanded) if made.runs else []
    return Plan(
        out=folder.root,
        runs=named([_with_paths(with_own_snapshot(run), folder) for run in made.runs.values()]),
        starts=[
            job.updated(argv=[*job.argv, "--save", str(folder.start_checkpoint(job.id))])
            for job in made.starts.values()
        ],
        # 6. Say what cannot run, and if that is everything, what could.
        rejected=list(dict.fromkeys(_rejected_points(expanded))),
        nearest=[] if made.runs else nearest(_almost_valid(expanded)),
        filtered=sum(point.filtered for point in expanded),
        hardware=list(dict.fromkeys(point.settings.hardware for point in expanded if point.valid)),
        launcher=first.launcher,
        prediction_notes=made.predictions.notes,
        config_warnings=[
            *lost,
            *unequal_batches(point.settings for point in expanded if point.valid),
        ],
        skip_oversized=first.skip_oversized,
        validate=first.validate,
        points=made.points,
        secrets=secrets,
        sources=sources_read(),
    )


def _check_shared_settings(points: list[Settings]) -> tuple[list[Environment], dict[str, str]]:
    """Return each point's environment, and the secret variables of all."""
    reader, environments = EnvironmentReader(), []
    secrets: dict[str, str] = {}
    for settings in points:
        varying = [k for k in _SAME_IN_ALL_POINTS if getattr(settings, k) != getattr(points[0], k)]
        _ = settings.trainer  # an error even if nothing can run
        environments.append(reader.read(settings.env))
        for name, value in environments[-1].secret.items():
            if secrets.setdefault(name, value) != value:
                varying.append(f"env.{name}, a secret,")
        if settings.trackers != points[0].trackers:
            raise UsageError("trackers cannot vary. Give one list, as in trackers=[wandb,mlflow].")
        if varying:
            raise UsageError(f"{varying[0]} cannot vary within a sweep. Give it one value.")
    return environments, secrets


class _Expanded(NamedTuple):
    settings: Settings
    reasons: tuple[str, ...]  # why it cannot run in any layout
    valid: list[Layout]
    rejected: list[Judged]
    filtered: int


def _expand(s: Settings, counted: Counted | None, predictions: Predictions) -> _Expanded:
    common = tuple(workload_of(s).setting_reasons(s))
    judged: Iterable[Judged] = layouts(s, is_hopeless=bool(common))
    if counted and not common and counted[0] == s:
        judged = counted[1]
    valid, rejected, filtered = [], [], 0
    for layout, reasons in judged:
        if layout.dp is not None and not filters.passes(s, layout):
            filtered += not (reasons or common)
        elif reasons or common:
            rejected.append((layout, reasons + common))
        else:
            valid.append(layout)
    if any(layout.pipeline_layout == BALANCED for layout in valid):
        valid = Balancer(s, predictions.predictor(s)).balanced(valid)
    wanted = filters.passing_as_predicted(s, valid, predictions)
    return _Expanded(s, common, wanted, rejected, filtered + len(valid) - len(wanted))


def _with_chosen_layouts(
    expanded: list[_Expanded], environments: list[Environment], predictions: Predictions
) -> list[_Expanded]:
    if all(point.settings.layouts == "all" for point in expanded):
        return expanded

    def id_of(n: int, layout: Layout) -> str:
        alone = expanded[n]._replace(valid=[layout])
        return next(iter(_make_runs([alone], [environments[n]], None, predictions).runs))

    kept = chosen_layouts([(p.settings, p.valid) for p in expanded], predictions, id_of)
    counts: dict[str, set[int]] = {}  # the GPU counts at which each training has a run
    for point, valid in zip(expanded, kept, strict=True):
        counts.setdefault(training_key(point.settings), set()).update(at.gpus for at in valid)

    def unanswered(point: _Expanded) -> list[Judged]:
        """A rejected layout matters only if no other was chosen in its place."""
        kind, own = point.settings.layouts, counts[training_key(point.settings)]
        if (kind == "one" and own) or (kind != "all" and point.filtered):
            return []
        return [one for one in point.rejected if kind == "all" or one[0].gpus not in own]

    pairs = zip(expanded, kept, strict=True)
    return [point._replace(valid=valid, rejected=unanswered(point)) for point, valid in pairs]


def _lost_to_the_filter(expanded: list[_Expanded]) -> list[str]:
    """Name the models of which a limit such as `pred_days <= 1` leaves some training no run."""
    limited = [
        p for p in expanded if p.settings.layouts == "one" and filters.is_predictive(p.settings)
    ]
    kept = {training_key(point.settings) for point in limited if point.valid}
    lost = (p.settings for p in limited if p.filtered and training_key(p.settings) not in kept)
    names = ", ".join(dict.fromkeys(settings.model.name for settings in lost))
    return [f"filter= leaves some points of {names} without any layout"] * bool(names)


def _one_for_each_run(point: _Expanded, predictions: Predictions) -> Iterator[_Expanded]:
    """Split a point that reads its runs' own axes or seeds, and judge each with its values."""
    yield point._replace(valid=[]) if point.settings.late_values else point
    for repeat in point.settings.each_repeat() if point.settings.late_values else ():
        for layout in point.valid:
            own = with_own_values(replace(repeat, repeats=1), layout)
            alone = own.pinned_to(layout).with_axes(sizes=None)
            yield _expand(alone, None, predictions)._replace(settings=own)


class _Made(NamedTuple):
    """The runs and starts of a plan, by id. Points that have the same id become one run."""

    runs: dict[str, Run]
    points: dict[str, tuple[Settings, Layout]]
    starts: dict[str, Job]
    predictions: Predictions


def _make_runs(
    expanded: list[_Expanded],
    environments: list[Environment],
    starts_from: Settings | None,
    predictions: Predictions,
) -> _Made:
    made = _Made({}, {}, {}, predictions)
    for point, environment in zip(expanded, environments, strict=True):
        if not point.valid:
            continue
        workload = workload_of(point.settings)
        predict = made.predictions.of(point.settings) if workload.is_predicted else lambda _: {}
        predicted = list(map(predict, point.valid))
        for repeat in point.settings.each_repeat():
            if start := workload.start(repeat.with_trainer_of(starts_from or repeat), environment):
                # It gets only the variables that its runs share, so a bad value fails no others.
                earlier = made.starts.get(start.id, start)
                shared = {k: v for k, v in earlier.env.items() if start.env.get(k) == v}
                made.starts[start.id] = earlier.updated(env=shared)
            make_run = workload.run_maker(repeat, environment, start)
            make_run = make_run or functools.partial(program_run, repeat, environment)
            for layout, prediction in zip(point.valid, predicted, strict=True):
                run = with_trackers(make_run(layout, prediction), repeat)
                run = run.updated(swept=dict(repeat.swept)) if repeat.swept else run
                _refuse_two_jobs(made.runs.setdefault(run.id, run), run)
                made.points.setdefault(run.id, (repeat, layout))
    return made


def _refuse_two_jobs(kept: Run, run: Run) -> None:
    """Neither setting enters an id, so a sweep over one would keep only its first value."""
    if kept.job_tokens != run.job_tokens or kept.gpu_hour_price != run.gpu_hour_price:
        key = "job_tokens" if kept.job_tokens != run.job_tokens else "hardware.gpu_hour_price"
        raise UsageError(f"{key} changes no run, so it cannot be swept. Give it one value.")


def _default_out(first: Settings, run_ids: Iterable[str]) -> Path:
    subject = re.sub(r"[^\w.-]", "-", workload_of(first).subject(first))
    return Path("outputs", f"{subject}-{digest(sorted(run_ids))[:6]}")


def _refuse_shared_saves(runs: Iterable[Run]) -> None:
    key = f"{ARGS}save"
    saves = [str(run.settings[key]) for run in runs if key in run.settings]
    saves = [save for save in saves if not differs_by_run(save)]
    if len(set(saves)) < len(saves):
        raise UsageError(
            "Several runs would overwrite each other's checkpoints in megatron.args.save. "
            "Leave it out: with megatron.args.save_interval, each run saves in its own folder."
        )


def _with_paths(run: Run, folder: SweepFolder) -> Run:
    """Add the flags that point into the sweep folder, unless the user has given them."""
    has_data, saves = "--mock-data" not in run.argv, "--save-interval" in run.argv
    if run.program or not (run.start or has_data or saves):
        return run
    home, paths = folder.home(run), dict[str, object]()
    # Given a start as well, Megatron would fall back on it if the user's checkpoint were missing.
    if run.start and not loads_other_checkpoint(run.flag("--load"), run.flag("--save")):
        paths["--pretrained-checkpoint"] = folder.start_checkpoint(run.start)
    if has_data:  # runs that start together would read each other's half-written cache
        paths["--data-cache-path"] = home / "data-cache"
    if saves:  # Megatron resumes from here once there is a checkpoint, and else loads the start
        paths["--save"] = paths["--load"] = run.flag("--save") or home / "checkpoints"
    extra = (w for flag, path in paths.items() if flag not in run.argv for w in (flag, str(path)))
    return run.updated(argv=[*run.argv, *extra])


def _rejected_points(expanded: list[_Expanded]) -> Iterator[Rejected]:
    workloads = [workload_of(point.settings) for point in expanded]
    swept = {
        name: varying_keys([workload.varied() for workload in workloads if workload.name == name])
        for name in {point.settings.workload.name for point in expanded if point.rejected}
    }
    for point, workload in zip(expanded, workloads, strict=True):
        if point.rejected:
            labels, own = workload.labels(point.settings), workload.varied()
            varied = " ".join(f"{key}={own[key]}" for key in swept[workload.name] if key in own)
            for layout, reasons in point.rejected:
                yield Rejected(**labels, **layout._asdict(), reasons=reasons, varied=varied)


def _almost_valid(expanded: list[_Expanded]) -> list[tuple[Settings, Layout]]:
    """Return the points that another layout could make valid, with the fewest reasons first."""
    rejected = [(p.settings, *judged) for p in expanded if not p.reasons for judged in p.rejected]
    return [(s, layout) for s, layout, _ in sorted(rejected, key=lambda one: len(one[2]))]


def _with_earlier_defaults(today: Plan, points: list[Settings]) -> Plan | None:
    """Plan again with an earlier release's defaults, if the sweep folder was begun with them."""
    if all(with_earlier_defaults(s) is s for s, _ in today.points.values()):
        return None
    if not (folders := folders_begun_earlier(today.out, is_default=points[0].out is None)):
        return None
    earlier = plan_settings(map(with_earlier_defaults, points))
    if earlier.out not in folders or earlier.points.keys() == today.points.keys():
        return None
    return replace(earlier, config_warnings=[NOTICE])


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A large plan makes millions of objects and no cycles, and Python would keep scanning them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # this counts the new objects as old, without a scan
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()
