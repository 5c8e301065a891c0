"""Find what the profilers wrote in a run's folder, and read each trace only once."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import ijson

from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.traces.kineto import Stages, rank_of, read_timeline
from megasweep.analysis.traces.step_parts import StepParts, measured_parts, predicted_parts
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import DAMAGED_GZIP, read_json, write_json
from megasweep.sweeps.megatron.profiler_flags import (
    RECORD_MEMORY,
    SNAPSHOT_PATH,
    is_profiled,
    stage_stride,
    uses_nsys,
)
from megasweep.sweeps.spec.records import Run, digest
from megasweep.sweeps.store.attempts import attempts_in
from megasweep.sweeps.store.folder import SweepFolder

_TRACES = "torch_profile"
_OUTPUTS = (f"{_TRACES}/*.json", f"{_TRACES}/*.json.gz", "chakra/*", "nsys-*", "memory_snapshot*")
_MOST_RANKS = 4  # Megatron traces every rank unless it is told otherwise, and reading takes long
_UNREADABLE = (ijson.JSONError, KeyError, TypeError, AttributeError, ValueError, *DAMAGED_GZIP)


class RankParts(NamedTuple):
    trace: Path
    rank: int | None
    stage: int | None
    parts: StepParts | None
    problem: str | None  # why all or some of the parts are unknown


@dataclass(frozen=True)
class Profile:
    """One run's traces: its own, and those of the short runs that `megasweep profile` made."""

    run: ComparedRun
    planned: Run
    folder: SweepFolder
    files: list[Path]  # the latest attempt's first

    @property
    def predicted(self) -> StepParts | None:
        seconds = self.planned.pred_step_parts_s
        return predicted_parts(seconds) if seconds else None

    @cached_property
    def ranks(self) -> list[RankParts]:
        """The step of a few ranks, from the latest traces."""
        traces = [file for file in self.files if file.parent.name == _TRACES]
        planned = self.planned
        stages = Stages(planned.gpus, planned.pp, stage_stride(planned))
        latest = {trace: _rank_in(trace) for trace in traces if trace.parent == traces[0].parent}
        return [self._divided(trace, latest[trace], stages) for trace in _spread(latest, stages)]

    def _divided(self, trace: Path, rank: int | None, stages: Stages) -> RankParts:
        stage = None if rank is None else stages.of(rank)
        try:
            parts = _cached_parts(trace, stages, self.planned.device != "cpu", self.folder)
        except OSError as error:
            return RankParts(trace, rank, stage, None, f"it cannot be read ({error.strerror})")
        if isinstance(parts, str):
            return RankParts(trace, rank, stage, None, parts)
        no_kernels = "it holds no kernel, as when CUPTI is missing or may not be used"
        return RankParts(trace, rank, stage, parts, None if parts.compute_ms else no_kernels)


def profiles_of(runs: Iterable[ComparedRun], planned: Mapping[str, Run]) -> list[Profile]:
    """Return the profiles of those runs that have one. No trace is read yet."""
    found = []
    for run in runs:
        if (plan := planned.get(run.run_id)) and not plan.program:
            folder = SweepFolder(Path(run.origin))
            homes = [folder.home(plan)] if is_profiled(plan) else []
            if (short := folder.profile_of(plan)).exists():
                homes += (short.root / "runs").glob("*")
            if files := files_in(homes) + _named_snapshot(folder, plan):
                found.append(Profile(run, plan, folder, files))
    return found


def untraced(
    runs: Iterable[ComparedRun], planned: Mapping[str, Run]
) -> Iterator[tuple[ComparedRun, str]]:
    """Yield each run of which a profile was asked and is not there, with the reason."""
    for run in runs:
        if not (plan := planned.get(run.run_id)) or plan.program:
            continue
        folder = SweepFolder(Path(run.origin))
        if run.completed and "--profile" in plan.argv and not files_in([folder.home(plan)]):
            needs = ", which needs nsys on the job's PATH" * uses_nsys(plan)
            yield run, f"no trace in the run's folder from --profile{needs}"
        if (short := folder.profile_of(plan)).exists():
            with contextlib.suppress(UsageError):  # a damaged sweep.json
                latest = short.read().runs[-1]
                if not files_in([short.home(latest)]):
                    state = short.state(latest)
                    cause = f" ({state.record.cause})" if state.record.cause else ""
                    yield run, f"no trace from megasweep profile: {state.status}{cause}"


def files_in(homes: Iterable[Path]) -> list[Path]:
    """Return the profilers' files in these jobs' folders, the latest attempt's first."""
    by_attempt = (
        [file for pattern in _OUTPUTS for file in sorted(attempt.folder.glob(pattern), key=_order)]
        for home in homes
        for attempt in attempts_in(home)
    )
    latest_first = sorted(filter(None, by_attempt), key=lambda files: -files[0].lstat().st_mtime)
    return [file for files in latest_first for file in files]


def _named_snapshot(folder: SweepFolder, run: Run) -> list[Path]:
    """Return the memory snapshot, if the user chose its place."""
    given = folder.as_launched(run).flag(SNAPSHOT_PATH) if RECORD_MEMORY in run.argv else None
    return [Path(given)] if given and Path(given).is_file() else []


def _order(file: Path) -> tuple[int, str]:
    return len(file.name), file.name  # rank 2 before rank 10


def _rank_in(trace: Path) -> int | None:
    with contextlib.suppress(OSError, *_UNREADABLE):
        return rank_of(trace)
    return None


def _spread(ranks: dict[Path, int | None], stages: Stages) -> list[Path]:
    """Of many traces, choose one a stage, for a few stages that include the first and the last."""
    traces = sorted(ranks, key=lambda trace: (ranks[trace] is None, ranks[trace]))
    if len(traces) > _MOST_RANKS:
        by_stage: dict[int, Path] = {}
        for trace in traces:
            by_stage.setdefault(stages.of(ranks[trace] or 0), trace)
        traces = list(by_stage.values())
    places = {n * (len(traces) - 1) // (_MOST_RANKS - 1) for n in range(_MOST_RANKS)}
    return [trace for place, trace in enumerate(traces) if place in places]


def _cached_parts(
    trace: Path, stages: Stages, on_gpu: bool, folder: SweepFolder
) -> StepParts | str:
    """Return the trace's step, or why it has none."""
    status = trace.stat()
    signature = f"{_reader_version()} {status.st_size} {status.st_mtime_ns}"
    cache = folder.root / ".cache" / f"trace-{digest(str(trace.relative_to(folder.root)))}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (known := read_json(cache))["of"] == signature:
            return known["parts"] if isinstance(known["parts"], str) else StepParts(*known["parts"])
    try:
        timeline = read_timeline(trace, stages, on_gpu=on_gpu)
        parts = measured_parts(timeline) if timeline.steps else "it holds no whole step"
    except _UNREADABLE:
        parts = "it is cut short or damaged"
    with contextlib.suppress(OSError):  # the sweep's folder may belong to someone else
        cache.parent.mkdir(exist_ok=True)
        write_json(cache, {"of": signature, "parts": parts})
    return parts


@functools.cache
def _reader_version() -> str:
    return digest([file.read_text() for file in sorted(Path(__file__).parent.glob("*.py"))])
