"""Which runs may be ranked together, and what sets the groups apart."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from megasweep.analysis.comparing.configurations import (
    UNDESCRIBED,
    Configuration,
    configurations,
    grouped,
    settings_key,
    work_of,
)
from megasweep.analysis.logs.launch import Validation
from megasweep.analysis.runs.columns import RUN_COLUMNS
from megasweep.analysis.runs.compared_run import DROPOUTS, ComparedRun, Curve
from megasweep.analysis.runs.frames import Results
from megasweep.analysis.runs.gpus import usual_gpu
from megasweep.sweeps.megatron.profiler_flags import PROFILER_FLAG, TOOL_SETTING
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.flag_homes import with_variants_in_model
from megasweep.sweeps.spec.layout import MESH_AXES

_NEIGHBOURS = 20  # the largest groups, among which each group's nearest is sought


@dataclass(eq=False)
class Group:
    """Runs that do the same work in a step on the same hardware, so their times can be ranked."""

    number: int
    runs: list[ComparedRun]
    work: dict[str, Any]
    nearest: "Group | None" = None

    @cached_property
    def configurations(self) -> list[Configuration]:
        """The simplest first, and without the runs that a later sweep has repeated.

        Logs that give no seed may differ in anything that they leave unsaid, so each stands alone.
        """
        latest = simplest_first(run for run in self.runs if not run.is_past)
        seeded = configurations(run for run in latest if run.seed is not None)
        alone = [Configuration([run]) for run in latest if run.seed is None]
        return sorted(seeded + alone, key=lambda configuration: configuration.first.simplicity)

    @cached_property
    def profiled_copies(self) -> list[Configuration]:
        """Those that repeat a timed configuration under a profiler, and so are not its rivals."""

        def but_for_the_profiler(c: Configuration) -> object:
            own = {k: v for k, v in c.settings.items() if not _is_about_the_profiler(k)}
            return c.first.layout, c.first.gpus, c.first.variant, settings_key(own)

        profiled = [c for c in self.configurations if c.settings.get(f"{ARGS}profile")]
        plain = (c for c in self.configurations if profiled and c not in profiled and c.step_ms)
        originals = set(map(but_for_the_profiler, plain))
        short = [c for c in self.configurations if TOOL_SETTING in c.settings]
        return short + [c for c in profiled if but_for_the_profiler(c) in originals]

    @cached_property
    def rivals(self) -> list[Configuration]:
        return [c for c in self.configurations if c not in self.profiled_copies]

    @property
    def title(self) -> str:
        run, work = self.runs[0], self.work
        if not (run.model or self.is_described):
            return run.name
        shape = f"{work.get('model.num_layers')} layers of width {work.get('model.hidden_size')}"
        hardware = work.get("gpu") or run.hardware
        return (run.model or shape) + (f" on {hardware}" if hardware else "")

    @property
    def is_described(self) -> bool:
        return UNDESCRIBED not in self.work

    @property
    def differs_by(self) -> dict[str, tuple[Any, Any]]:
        """The settings in which it differs from the nearest group, with both values."""
        return _differences(self.work, self.nearest.work) if self.nearest else {}

    @property
    def furthest(self) -> list[ComparedRun]:
        """For each precision and implementation, the run that strays most from its reference."""
        compared = (run for run in simplest_first(self.runs) if run.largest_gap is not None)
        variants = grouped(compared, lambda run: run.variant).values()
        return [max(runs, key=lambda run: run.largest_gap or 0) for runs in variants]

    @property
    def caveats(self) -> list[str]:
        """Why these losses would differ even if every layout were right."""
        pairs = [(r, r.reference) for r in self.runs if r.reference and not r.is_reference]
        found = []
        if any(not run.start or run.start != reference.start for run, reference in pairs):
            found.append("not all runs are known to have started from the same weights")
        if any(run.settings.get(key) for run, _ in pairs for key in DROPOUTS):
            found.append("dropout is on, and each layout draws its own masks")
        return found


def simplest_first(runs: Iterable[ComparedRun]) -> list[ComparedRun]:
    return sorted(runs, key=lambda run: run.simplicity)


def groups_of(runs: list[ComparedRun]) -> list[Group]:
    """Group the runs, with the largest group first."""
    gpus = gpu_settings(runs)
    work = {r: work_of(r) | {"hardware": r.hardware or r.device} | gpus[r] for r in runs}
    alike = grouped(runs, lambda run: settings_key(work[run])).values()
    by_size = sorted(alike, key=len, reverse=True)
    groups = [Group(number, runs, work[runs[0]]) for number, runs in enumerate(by_size, 1)]
    described = [group for group in groups if group.is_described]
    for group in described:
        others = (other for other in described[:_NEIGHBOURS] if other is not group)
        group.nearest = min(
            others, key=lambda o: len(_differences(group.work, o.work)), default=None
        )
    return groups


def _is_about_the_profiler(key: str) -> bool:
    return bool(PROFILER_FLAG.fullmatch(key.removeprefix(ARGS)))


def gpu_settings(runs: list[ComparedRun]) -> dict[ComparedRun, dict[str, str | None]]:
    """Return each run's logged GPU as a setting, where the hardware's name does not imply it.

    A run that has logged none stays with the runs on the usual GPU.
    """
    found: dict[ComparedRun, dict[str, str | None]] = {}
    for hardware, own in grouped(runs, lambda run: run.hardware).items():
        usual = usual_gpu(hardware, (run.gpu for run in own))
        is_needed = hardware and any(r.gpu not in (None, usual) or r.ran_on_other_gpu for r in own)
        found |= {run: {"gpu": run.gpu or usual} if is_needed else {} for run in own}
    return found


def compared_runs(results: Results) -> list[ComparedRun]:
    steps = results.steps
    positions = steps.groupby("run_id", sort=False).indices
    times, timed = steps["step_ms"].to_numpy(), steps["timed"].to_numpy()
    unknown = np.full(len(steps), np.nan)
    columns = {
        f.name: steps[f.name].to_numpy() if f.name in steps else unknown for f in fields(Curve)
    }
    table = results.runs[list(RUN_COLUMNS)]
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    runs = []
    for row in rows:
        own = np.asarray(positions.get(row["run_id"], []), dtype=int)
        in_order = own[np.unique(columns["iteration"][own], return_index=True)[1]]
        curve = Curve(**{name: values[in_order] for name, values in columns.items()})
        with_time = own[timed[own] & (times[own] > 0)]
        values = {str(name): value for name, value in row.items()}
        values["settings"] = with_variants_in_model(values["settings"])
        axes = {axis: values.pop(axis) for axis in MESH_AXES}
        runs.append(ComparedRun(**values, axes=axes, curve=curve, step_times=times[with_time]))
    _add_validations(runs, results.validations)
    _assume_unlogged_flags([run for run in runs if not run.is_planned])
    return runs


def _add_validations(runs: list[ComparedRun], validations: pd.DataFrame) -> None:
    by_id = {run.run_id: run for run in runs}
    for run_id, iteration, split, loss, ppl in validations.itertuples(index=False):
        step = None if pd.isna(iteration) else int(iteration)
        by_id[run_id].validations.append(Validation(step, split, loss, ppl))


def _assume_unlogged_flags(logs: list[ComparedRun]) -> None:
    """Keep a log that is cut off, or of another dialect, with the logs that it agrees with."""
    works = {run: work_of(run) for run in logs}
    flags = {run: {k: v for k, v in works[run].items() if k in run.logged_flags} for run in logs}

    def shape(run: ComparedRun) -> str:
        return settings_key({k: v for k, v in works[run].items() if k not in flags[run]})

    for alike in grouped(logs, shape).values():
        distinct = {settings_key(flags[run]): run for run in alike}.values()
        for run in alike:
            agreeing = (
                flags[other]
                for other in distinct
                for shown in [run.flags_beside(other)]
                if {k: v for k, v in flags[other].items() if k in shown} == flags[run]
            )
            run.assumed = max(agreeing, key=len, default=flags[run])


def _differences(first: dict[str, Any], second: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (first.get(key), second.get(key)) for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
