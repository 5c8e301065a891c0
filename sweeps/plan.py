"""Compose, expand and check: everything that happens before anything is written."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra._internal.config_loader_impl import ConfigLoaderImpl

from megasweep.sweeps import rules
from megasweep.sweeps.compose import Grid, grids
from megasweep.sweeps.config_files import PRIMARY, config_errors, open_loader
from megasweep.sweeps.datasets import read_blend
from megasweep.sweeps.environment import Environment, EnvironmentReader
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.folder import Manifest, SweepFolder
from megasweep.sweeps.grid import layouts
from megasweep.sweeps.naming import named
from megasweep.sweeps.overrides import to_hydra
from megasweep.sweeps.points import settings_of
from megasweep.sweeps.records import Job, Rejected, Run, digest
from megasweep.sweeps.runs import make_run, start_job
from megasweep.sweeps.settings import Hardware, Launcher, Layout, Settings
from megasweep.sweeps.trainer import find_trainer

_REASONS_SHOWN = 6


@dataclass(frozen=True, kw_only=True)
class Plan:
    out: Path
    runs: list[Run]
    starts: list[Job]
    rejected: list[Rejected]
    launcher: Launcher
    hardware: list[Hardware]  # of the runs
    secrets: dict[str, str] = field(repr=False)

    @property
    def manifest(self) -> Manifest:
        return Manifest(runs=self.runs, starts=self.starts, rejected=self.rejected)

    def require_runs(self) -> None:
        if self.runs:
            return
        reasons = list(dict.fromkeys(r for point in self.rejected for r in point.reasons))
        more = len(reasons) - _REASONS_SHOWN
        lines = reasons[:_REASONS_SHOWN] + [f"and {more} more, which `plan` lists"] * (more > 0)
        raise UsageError("No point of the sweep can run:" + "".join(f"\n  {x}" for x in lines))


def plan(
    overrides: Sequence[str], *, config_dir: str | None = None, config_name: str = PRIMARY
) -> Plan:
    """Plan overrides as people type them."""
    return plan_with(open_loader(config_dir), config_name, [to_hydra(line) for line in overrides])


def plan_with(loader: ConfigLoaderImpl, config_name: str, lines: Sequence[str]) -> Plan:
    """Plan overrides that are in Hydra's grammar."""
    for files_read_once_a_plan in (read_blend, find_trainer):
        files_read_once_a_plan.cache_clear()
    with config_errors():
        parts = grids(loader, config_name, lines)
        _refuse_too_many(parts)
        planner = _Planner()
        for grid in parts:
            for point in grid.points():
                planner.add(settings_of(point))
    return planner.finish()


def _refuse_too_many(parts: list[Grid]) -> None:
    limit = max(grid.limit for grid in parts)
    error = UsageError(
        f"The sweep has more than {limit:,} points. Narrow it, or raise the limit: max_points=N."
    )
    count = sum(grid.size for grid in parts)
    if count > limit:
        raise error
    for grid in parts:
        points, weight = grid.sample(rules.decides_layouts)
        for settings in map(settings_of, points):
            candidates = layouts(settings.gpus, settings.parallel)
            valid = sum(not rules.layout_reasons(settings, layout) for layout in candidates)
            count += max(valid * settings.repeats - 1, 0) * weight
            if count > limit:
                raise error


class _Planner:
    def __init__(self) -> None:
        self._environments = EnvironmentReader()
        self._first: Settings | None = None
        self._runs: dict[str, Run] = {}
        self._starts: dict[str, Job] = {}
        self._rejected: dict[Rejected, None] = {}
        self._hardware: dict[Hardware, None] = {}
        self._secrets: dict[str, str] = {}

    def add(self, settings: Settings) -> None:
        if self._first is None:
            self._first = settings
            self._environments.require_no_secret(settings.launcher.setup)
        _require_constant("out", self._first.out, settings.out)
        _require_constant("launcher", self._first.launcher, settings.launcher)
        find_trainer(settings.megatron.path, settings.image)  # an error even if nothing can run
        environment = self._environments.read(settings.env)
        for name, value in environment.secret.items():
            _require_constant(
                f"env.{name}, a secret,", self._secrets.setdefault(name, value), value
            )
        common = rules.setting_reasons(settings)
        valid = []
        for layout in layouts(settings.gpus, settings.parallel):
            if reasons := rules.layout_reasons(settings, layout) + common:
                self._reject(settings, layout, reasons)
            else:
                valid.append(layout)
        if valid:
            self._hardware[settings.hardware] = None
            for repeat in settings.each_repeat():
                start = self._start(repeat, environment) if repeat.shares_start else None
                for layout in valid:
                    run = make_run(repeat, layout, environment, start)
                    self._runs.setdefault(run.id, run)

    def _reject(self, settings: Settings, layout: Layout, reasons: list[str]) -> None:
        point = Rejected(
            model=settings.model.name,
            hardware=settings.hardware.name,
            **vars(layout),
            dtype=settings.dtype,
            fp8=settings.fp8.label,
            impl=settings.impl,
            reasons=tuple(reasons),
        )
        self._rejected[point] = None

    def _start(self, settings: Settings, environment: Environment) -> Job:
        """A start gets only the variables that its runs share: a bad value fails only its runs."""
        job = start_job(settings, environment)
        earlier = self._starts.get(job.id, job)
        shared = {name: value for name, value in earlier.env.items() if job.env.get(name) == value}
        self._starts[job.id] = dataclasses.replace(earlier, env=shared)
        return job

    def _default_out(self, model: str) -> Path:
        return Path(
            "outputs", re.sub(r"[^\w.-]", "-", model) + "-" + digest(sorted(self._runs))[:6]
        )

    def finish(self) -> Plan:
        first = self._first
        assert first is not None
        out = first.out or self._default_out(first.model.name)
        folder = SweepFolder(user_path(out))
        _refuse_shared_saves(list(self._runs.values()))
        return Plan(
            out=folder.root,
            runs=named([_placed_run(run, folder) for run in self._runs.values()]),
            starts=[_placed_start(job, folder) for job in self._starts.values()],
            rejected=list(self._rejected),
            launcher=first.launcher,
            hardware=list(self._hardware),
            secrets=self._secrets,
        )


def _require_constant(name: str, first: object, other: object) -> None:
    if first != other:
        raise UsageError(f"{name} cannot vary within a sweep. Give it one value.")


def _refuse_shared_saves(runs: list[Run]) -> None:
    saves = [
        run.settings["megatron.args.save"] for run in runs if "megatron.args.save" in run.settings
    ]
    if len(set(map(str, saves))) < len(saves):
        raise UsageError(
            "Several runs would overwrite each other's checkpoints in megatron.args.save. "
            "Leave it out: with megatron.args.save_interval, each run saves in its own folder."
        )


def _placed_run(run: Run, folder: SweepFolder) -> Run:
    home = folder.home(run)
    paths = {
        "--pretrained-checkpoint": run.start and folder.start_checkpoint(run.start),
        # A cache of its own: runs that start together would read each other's half-written one.
        "--data-cache-path": "--mock-data" not in run.argv and home / "data-cache",
        "--save": "--save-interval" in run.argv and home / "checkpoints",
        # Megatron resumes from here once there is a checkpoint, and until then loads the start.
        "--load": "--save-interval" in run.argv and (run.flag("--save") or home / "checkpoints"),
    }
    extra = [
        w
        for flag, path in paths.items()
        if path and flag not in run.argv
        for w in (flag, str(path))
    ]
    return dataclasses.replace(run, argv=[*run.argv, *extra])


def _placed_start(job: Job, folder: SweepFolder) -> Job:
    return dataclasses.replace(
        job, argv=[*job.argv, "--save", str(folder.start_checkpoint(job.id))]
    )
