"""Runs from a sweep folder: the plan, with what its attempts logged."""

import dataclasses
import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.launch import Launch
from megasweep.analysis.logs.outcomes import judge
from megasweep.analysis.logs.parallel import Reading
from megasweep.analysis.logs.reader import tail
from megasweep.analysis.runs.columns import RunRecord
from megasweep.analysis.runs.commands import launched_command, rerun_command
from megasweep.analysis.runs.dumped_flags import TORCH_DTYPES
from megasweep.analysis.runs.gpus import is_other_gpu, peak_of
from megasweep.analysis.runs.measurements import LoadedRun
from megasweep.sweeps.spec.layout import MESH_AXES
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.attempts import Attempt, attempts_in
from megasweep.sweeps.store.folder import Manifest, State, SweepFolder
from megasweep.sweeps.store.states import survey

_NEEDS_NO_EVIDENCE = ("pending", "running", "completed", "skipped", "cancelled", "pruned")
_FROM_THE_PLAN = {field.name for field in dataclasses.fields(RunRecord)} - {"peak_tflops"}
_LAST_LINES, _LINE_WIDTH = 12, 300
_PRINTED_AS = {"fp8_format": "fp8", "fp4_format": "fp4"}


class SweepRuns:
    """A sweep's runs. Statuses are read before logs, so a completed run never has half its log."""

    def __init__(self, folder: SweepFolder, manifest: Manifest) -> None:
        self._folder, self._runs = folder, manifest.runs
        self._states = survey(folder, manifest).states
        self._attempts = {
            run.id: attempts_in(folder.home(run)) if self._states[run.id].attempt else []
            for run in manifest.runs
        }

    @property
    def logs(self) -> dict[Path, Path]:
        """Every attempt's log, with the file that caches what was read from it."""
        return {
            attempt.log: self._folder.cache_file(run_id, attempt)
            for run_id, attempts in self._attempts.items()
            for attempt in attempts
        }

    def loaded(self, readings: Mapping[Path, Reading]) -> Iterator[LoadedRun]:
        for run in self._runs:
            launches = _joined(self._attempts[run.id], readings)
            yield _loaded(run, self._states[run.id], launches, self._folder)


def _loaded(run: Run, state: State, launches: list[Launch], folder: SweepFolder) -> LoadedRun:
    record, latest = state.record, launches[-1]
    planned = Arguments.from_argv([] if run.program else run.argv)
    arguments = Arguments({**planned.printed, **latest.arguments})
    versions = record.versions or latest.versions
    result = RunRecord(
        # The plan's own fields, such as dtype and pred_fits, are columns under the same names.
        **{name: value for name, value in vars(run).items() if name in _FROM_THE_PLAN},
        run_id=run.id,
        axes={axis: getattr(run, axis) for axis in MESH_AXES},
        source=str(state.log) if state.log else None,
        files=[str(state.log)] if state.log else [],
        dialect="timing" if run.is_timed else latest.dialect if run.program else "megatron",
        status=str(state.status),
        cause=record.cause,
        evidence=_evidence(state, latest),
        fp8_emulated=run.emulated_recipe is not None,
        stand_in_kernels=run.uses_stand_in_kernels,
        attempts=state.attempt.number if state.attempt else 0,
        hosts=record.hosts,
        started_at=record.started_at,
        origin=str(folder.root),
        audit=latest.audit or None,
        versions=versions,
        arguments=latest.arguments,
        environment=record.env or run.env,
        command=launched_command(run, record),
        rerun_command=rerun_command(run, state, folder),
        trackers=folder.trackers_of(run) if state.attempt else {},
        peak_tflops=peak_of(versions.get("gpu")) or run.peak_tflops or peak_of(run.hardware),
        differs_from_plan="; ".join(plan_differences(run, latest, versions.get("gpu"))) or None,
    )
    return LoadedRun(result, launches, arguments, run)


def _evidence(state: State, launch: Launch) -> str | None:
    if state.status in _NEEDS_NO_EVIDENCE or not state.log:
        return None
    last_lines = (line[:_LINE_WIDTH] for line in tail(state.log).splitlines()[-_LAST_LINES:])
    return judge(launch, exit_code=1).evidence or "\n".join(last_lines) or None


def _joined(attempts: list[Attempt], readings: Mapping[Path, Reading]) -> list[Launch]:
    """Return the latest attempt, preceded by the earlier steps that its checkpoint holds."""
    launches: list[Launch] = []
    for attempt in reversed(attempts):
        reading = readings[attempt.log]
        launch = Launch() if isinstance(reading, str) else reading[-1]
        if launch.workload and launch.steps and not launch.resumed_at:
            launch = _with_resume(launch, attempts[: attempts.index(attempt)], readings)
        if launches:
            launch = up_to(launch, launches[0].resumed_at)
            if not launch.steps:
                continue
        elif not launch.steps and not launch.resumed_at and attempt.read().batch:
            continue  # a requeued job that has not got going has replaced nothing yet
        launches.insert(0, launch)
        if not launch.resumed_at:
            break
    if not launches and attempts and not isinstance(latest := readings[attempts[-1].log], str):
        return latest[-1:]
    return launches or [Launch()]


def _with_resume(
    launch: Launch, earlier: list[Attempt], readings: Mapping[Path, Reading]
) -> Launch:
    """A command does not say that it resumed, but its steps then begin later than they once did."""
    first = int(launch.steps.value("iteration", 0))
    before = (read[-1] for a in earlier if not isinstance(read := readings[a.log], str))
    if any(other.steps and other.steps.value("iteration", 0) < first for other in before):
        return dataclasses.replace(launch, resumed_at=first - 1)
    return launch


def up_to(launch: Launch, iteration: int) -> Launch:
    return dataclasses.replace(
        launch,
        steps=launch.steps.part(0, bisect_right(launch.steps["iteration"], iteration)),
        validations=[v for v in launch.validations if (v.iteration or 0) <= iteration],
        timers=[timer for timer in launch.timers if (timer.iteration or 0) <= iteration],
    )


def plan_differences(run: Run, launch: Launch, gpu: str | None = None) -> Iterator[str]:
    """Describe each difference. Megatron turns some options off silently; Slurm gives any GPU."""
    if is_other_gpu(run.hardware, gpu):
        yield f"the GPU is {gpu}, not {run.hardware} (on Slurm, set launcher.gpu_type)"
    if launch.recount:
        yield (
            f"{launch.recount} with another loss, and only the first is read, so "
            "workload.patterns.iteration needs a count that never restarts"
        )
    planned = Arguments.from_argv([] if run.program else run.argv)
    logged = Arguments(launch.arguments)
    expected = {**planned.printed, "world_size": str(run.gpus), "data_parallel_size": str(run.dp)}
    for flag, value in expected.items():
        if "wandb" in flag or "tensorboard" in flag:  # they may have been added after it ran
            continue
        name = _PRINTED_AS.get(flag, flag)
        if name.startswith("no_") and name not in logged.printed:
            name, value = name.removeprefix("no_"), "False"
        if name in logged.printed and _differs(value, logged, name):
            yield f"{name} is {logged.word(name)}, not {value}"


def _differs(value: str, logged: Arguments, name: str) -> bool:
    """Paths, lists and expressions are printed in forms of Megatron's own, so they are left out."""
    if value in ("True", "False"):
        return logged.flag(name) not in (None, value == "True")
    if (word := logged.word(name) or "").startswith("torch."):
        dtype = TORCH_DTYPES.get(word.removeprefix("torch."))
        return value in TORCH_DTYPES.values() and value != dtype
    if value.isidentifier():
        is_word = logged.printed[name][:1].isalpha()
        return is_word and value not in word
    try:
        wanted, found = float(value), logged.real(name)
    except ValueError:
        return False
    return found is not None and not math.isclose(found, wanted)
