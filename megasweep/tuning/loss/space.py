"""The space of a search for loss, and the run that stands for each of its points."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hydra.core.override_parser.types import Override

from megasweep.sweeps.config.compose import Grid, elements, grids
from megasweep.sweeps.config.config_files import PRIMARY, config_errors, open_loader
from megasweep.sweeps.config.overrides import to_hydra
from megasweep.sweeps.errors import UsageError, only_for_megatron
from megasweep.sweeps.planning.plan import Plan, plan_settings
from megasweep.sweeps.planning.points import settings_of
from megasweep.sweeps.rules.training import budget_tokens
from megasweep.sweeps.sharding.parameters import count_parameters
from megasweep.sweeps.spec.layout import AXES, config_key
from megasweep.sweeps.spec.records import Run, digest
from megasweep.sweeps.spec.schedule import full_steps
from megasweep.sweeps.spec.settings import Settings
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.tuning.loss.dimensions import Choice, Dimension, Interval, Values, dimension_of

BATCH = "train.global_batch_size"
_LAYOUT_KEYS = {"parallel", *map(config_key, AXES)}
_SHARED = ("out", "repeats", "rehearse", "layouts", "tune.", "launcher", "hardware")
_MOST_TASKS = 100


@dataclass(frozen=True)
class LossSpace:
    grid: Grid
    dimensions: list[Dimension]  # what Optuna chooses
    # These change the model's size, its data or its tokens. Losses are not compared across them,
    # so each combination of their values is a task with a search of its own.
    task_dimensions: list[Choice]
    out: str | None = None

    @cached_property
    def tasks(self) -> list[Values]:
        keys = [one.key for one in self.task_dimensions]
        combinations = itertools.product(*(one.options for one in self.task_dimensions))
        return [dict(zip(keys, values, strict=True)) for values in combinations]

    @cached_property
    def by_key(self) -> dict[str, Dimension]:
        return {one.key: one for one in (*self.task_dimensions, *self.dimensions)}

    @cached_property
    def middle(self) -> Values:
        return {key: one.middle for key, one in self.by_key.items()}

    @cached_property
    def job(self) -> Settings:
        """One point's settings, from which to read what all points share."""
        return self.settings(self.middle)[0]

    @cached_property
    def sample(self) -> Plan:
        """Each task's middle and each setting's extremes, for the checks before a launch."""
        points = [self.middle | task for task in self.tasks]
        points += [self.middle | {one.key: at} for one in self.dimensions for at in one.probes]
        planned = plan_settings(s for values in points for s in self.settings(values))
        planned.require_runs()
        return planned

    @property
    def folder(self) -> SweepFolder:
        return SweepFolder(self.sample.out)

    def task_of(self, values: Values) -> int:
        return self.tasks.index({one.key: values[one.key] for one in self.task_dimensions})

    def overrides(self, values: Values) -> list[str]:
        """Return a point as it would be typed. Only a key of the user's own needs its plus."""
        lines = (str(self.by_key[key].plain(value).input_line) for key, value in values.items())
        return [line.lstrip("+") if "." in line.partition("=")[0] else line for line in lines]

    def label(self, values: Values) -> str:
        """Like `overrides`, but a whole section, such as a ladder's model, goes by its name."""
        plain = self.plain_values(values).items()
        return " ".join(
            f"{key}={value.get('name', value) if isinstance(value, dict) else value}"
            for key, value in plain
        )

    def plain_values(self, values: Values) -> dict[str, Any]:
        return {key: self.by_key[key].plain(value).value() for key, value in values.items()}

    def settings(self, values: Values) -> list[Settings]:
        """Return a point's settings, once for each combination of the axes that were listed."""

        def plain(override: Override) -> list[Override]:
            key = override.key_or_group
            is_searched = override.is_sweep_override() and key in values
            return [self.by_key[key].plain(values[key])] if is_searched else elements(override)

        with config_errors():
            listed = itertools.product(*map(plain, self.grid.overrides))
            return [self._for_search(settings_of(self.grid.point(one))) for one in listed]

    def _for_search(self, s: Settings) -> Settings:
        launcher = replace(s.launcher, prune=s.launcher.prune is not False)
        return replace(s, layouts="one", launcher=launcher, out=self.out or s.out)

    def plan(self, values: Values, repeat: int = 0) -> Plan:
        """Plan a point in the layout that is predicted to be best. A repeat has a later seed."""
        return plan_settings(
            replace(s, train=replace(s.train, seed=s.train.seed + repeat))
            for s in self.settings(values)
        )


def training_of(run: Run) -> str:
    """Return what runs share if they differ at most in their layout, and so have one loss."""
    return digest(run.settings, run.hardware, run.dtype, run.impl, run.fp8)


def loss_space_of(
    overrides: Sequence[str], *, config_dir: str | None = None, config_name: str = PRIMARY
) -> LossSpace | None:
    """Return None if there is no interval, which makes it a search for a layout."""
    with config_errors():
        grid, *others = grids(open_loader(config_dir), config_name, list(map(to_hydra, overrides)))
    if not any(o.is_interval_sweep() for one in (grid, *others) for o in one.overrides):
        return None
    if others:
        raise UsageError("A search for loss takes one sweep=. Tune each on its own.")
    swept = list(map(dimension_of, filter(Override.is_sweep_override, grid.overrides)))
    _refuse_keys(swept, grid)
    searched = [one for one in swept if one.key not in _LAYOUT_KEYS]
    space = _with_batch_unit(LossSpace(grid, searched, []))
    _refuse_settings(space)
    space = _with_tasks(space)
    _refuse_idle_intervals(space)
    if space.job.out:
        return space
    # The budget is left out of the name, since it may be raised to carry on.
    subject, runs = space.sample.out.name.rpartition("-")[0], map(training_of, space.sample.runs)
    name = f"tune-{subject}-{digest(sorted(runs))[:6]}"
    return replace(space, out=str(space.sample.out.with_name(name)))


def _refuse_keys(swept: Iterable[Dimension], grid: Grid) -> None:
    for one in swept:
        if one.key in _LAYOUT_KEYS and isinstance(one, Interval):
            raise UsageError(f"{one.key} is an axis of the layout. List its values, or use auto.")
        if one.key == "train.seed":
            raise UsageError(
                "A search over train.seed would find the luckiest. tune.repeats=3 trains the "
                "finalists on further seeds."
            )
        if one.key.startswith(_SHARED):
            raise UsageError(f"{one.key} cannot vary within a search. Give it one value.")
    if any(override.key_or_group == "tune.steps" for override in grid.overrides):
        raise UsageError(
            "tune.steps is only for a search for a layout. In a search for loss, train.tokens or "
            "train.train_iters gives each run's length."
        )
    combinations = math.prod(len(one.probes) for one in swept if one.key in _LAYOUT_KEYS)
    if combinations > _MOST_TASKS:
        raise UsageError(f"The axes' lists have over {_MOST_TASKS} combinations. Use auto.")


def _refuse_settings(space: LossSpace) -> None:
    job = space.job
    if not job.workload.is_predicted:
        raise only_for_megatron("tune", job.workload.name)
    if job.repeats > 1:
        raise UsageError("tune repeats only its finalists. Use tune.repeats in place of repeats.")
    if job.rehearse or job.launcher.dry_run:
        raise UsageError(
            "tune needs real losses, so it has no rehearsal or dry run. Try `megasweep run` with "
            "one value for each interval."
        )
    if not (job.tune.max_runs or job.tune.max_gpu_hours):
        raise UsageError("This search would never end. Give tune.max_runs or tune.max_gpu_hours.")
    if job.job_tokens:
        raise UsageError("A search for loss trains in full, so it has no use for job_tokens.")


def _with_batch_unit(space: LossSpace) -> LossSpace:
    """Draw only global batches that the ranks can share out in whole micro-batches."""
    batch = space.by_key.get(BATCH)
    if not isinstance(batch, Interval):
        return space
    if not batch.unit:
        raise _needs_integers(batch)

    def unit(s: Settings) -> int:
        fixed = {
            axis: min(given) if all(isinstance(n, int) for n in given) else 1
            for axis in ("tp", "pp", "cp", "micro_batch_size")
            for given in [s.axis_values(axis) or (1,)]
        }
        replicas = max(max(s.gpus) // (fixed["tp"] * fixed["pp"] * fixed["cp"]), 1)
        return int(replicas * fixed["micro_batch_size"])

    step = max(map(unit, space.settings(space.middle)))
    if batch.high // step * step < batch.low:
        return space
    whole = replace(batch, unit=step)
    return replace(space, dimensions=[whole if one is batch else one for one in space.dimensions])


def _needs_integers(one: Interval) -> UsageError:
    typed = str(one.override.input_line).partition("=")[2]
    return UsageError(f"{one.key} takes whole numbers. Write {one.key}='int({typed})'.")


def _task(s: Settings) -> dict[str, object]:
    """Return what runs have to share for their losses to be compared."""
    samples = s.megatron.args.get("train_samples") or full_steps(s) * s.train.global_batch_size
    return {
        "the model's size": (count_parameters(s.model), s.model.seq_length),
        "the data": (s.data.path, s.train.split, s.model.vocab_size),
        "the tokens that a run trains on": budget_tokens(s) or samples,
    }


def _with_tasks(space: LossSpace) -> LossSpace:
    apart: list[Choice] = []
    for one in space.dimensions:
        tasks = [_task(space.settings(space.middle | {one.key: at})[0]) for at in one.probes]
        changed = next((n for n in tasks[0] if any(t[n] != tasks[0][n] for t in tasks)), None)
        if changed and isinstance(one, Choice):
            apart.append(one)
        elif changed:
            fix = "List its values, and each gets a search of its own."
            fix = "Give train.tokens, which holds them equal." if one.key == BATCH else fix
            raise UsageError(f"{one.key} changes {changed}, so the losses do not compare. {fix}")
    tasks_needed = math.prod(len(one.options) for one in apart)
    if tasks_needed > min(space.job.tune.max_runs or _MOST_TASKS, _MOST_TASKS):
        raise UsageError(
            f"{' and '.join(one.key for one in apart)} make {tasks_needed:,} separate searches, "
            f"which is more than tune.max_runs or {_MOST_TASKS}. List fewer, or raise the budget."
        )
    return LossSpace(space.grid, [one for one in space.dimensions if one not in apart], apart)


def _refuse_idle_intervals(space: LossSpace) -> None:
    for one in (one for one in space.dimensions if isinstance(one, Interval)):
        if not one.unit:
            _refuse_fractions(space, one)
        ends = [space.plan(space.middle | {one.key: at}).runs for at in one.probes]
        if all(ends) and len({training_of(runs[0]) for runs in ends}) == 1:
            raise UsageError(f"{one.key} changes nothing in these runs, so it cannot be searched.")


def _refuse_fractions(space: LossSpace, one: Interval) -> None:
    """The ends have passed, so a value between them can fail only for being no whole number."""
    try:
        space.settings(space.middle | {one.key: one.low + min(one.high - one.low, 1) / 2})
    except UsageError:
        raise _needs_integers(one) from None
