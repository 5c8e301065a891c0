"""Runs from TensorBoard's event files. A run whose log is read too is left to that."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megasweep.analysis.logs.events import DIALECT
from megasweep.analysis.logs.job_files import JobLog
from megasweep.analysis.logs.launch import Launch
from megasweep.analysis.logs.log import same_settings
from megasweep.analysis.runs.log_runs import runs_in
from megasweep.analysis.runs.measurements import LoadedRun
from megasweep.analysis.runs.sweep_runs import up_to
from megasweep.sweeps.files import printable

_OF_ONE_RUN = ("lr", "seed", "save")  # besides its sizes and its layout
_PRINTED_LOSS = 6e-5  # torchtitan prints four decimals
_FEWEST_EQUAL = 3


@dataclass
class _Chain:
    """The event files of one run, and the launches that its curve is made of."""

    files: list[Path]
    launches: list[Launch]


def event_runs(
    readings: Mapping[Path, Launch], logged: Sequence[LoadedRun], skipped: dict[Path, str]
) -> Iterator[LoadedRun]:
    """Yield the runs that are not among `logged`. The others' files are added to `skipped`."""
    by_folder: dict[Path, list[_Chain]] = {}
    for path, launch in sorted(readings.items(), key=lambda pair: pair[1].first_stamps):
        _add(by_folder.setdefault(path.parent, []), path, launch)
    twins, names = _Twins(logged if readings else []), _names(list(by_folder))
    for folder, chains in sorted(by_folder.items()):
        for number, chain in enumerate(chains, 1):
            if twin := twins.of(chain):
                why = f"these are the curves of {twin.record.name}, whose log is read"
                skipped |= dict.fromkeys(chain.files, why)
            else:
                yield _loaded(chain, names[folder] + f"#{number}" * (len(chains) > 1))


def _add(chains: list[_Chain], path: Path, launch: Launch) -> None:
    """Join the file to the run that it resumes or retries, or else begin another."""
    for chain in reversed(chains):
        if not _may_be_one_run(chain.launches[-1], launch):
            continue
        before = launch.resumed_at or _first(launch) - 1
        is_resumed = launch.resumed_at or _first(launch) > _first(chain.launches[0])
        # megasweep gives each run a folder, so another launch there is another attempt.
        if is_resumed or (launch.trainer and chain.launches[-1].trainer):
            earlier = (up_to(one, before) for one in chain.launches) if is_resumed else ()
            kept = [one for one in earlier if one.steps]
            chain.launches = [*kept, replace(launch, resumed_at=before) if kept else launch]
            chain.files.append(path)
            return
    chains.append(_Chain([path], [launch]))


def _first(launch: Launch) -> int:
    return int(launch.steps.value("iteration", 0))


def _may_be_one_run(first: Launch, second: Launch) -> bool:
    shared = (key for key in _OF_ONE_RUN if key in first.arguments and key in second.arguments)
    are_equal = all(first.arguments[key] == second.arguments[key] for key in shared)
    return are_equal and same_settings(first, second)


class _Twins:
    """Finds the run whose log tells of the same training as some event files."""

    def __init__(self, logged: Sequence[LoadedRun]) -> None:
        self._by_folder: dict[str, list[tuple[LoadedRun, Launch]]] = {}
        self._without_folder: list[LoadedRun] = []
        for run in logged:
            for launch in run.launches:
                if folder := launch.arguments.get("tensorboard_dir"):
                    self._by_folder.setdefault(os.path.normpath(folder), []).append((run, launch))
            if run.launches[-1].steps and "tensorboard_dir" not in run.launches[-1].arguments:
                self._without_folder.append(run)

    def of(self, chain: _Chain) -> LoadedRun | None:
        last, parts = chain.launches[-1], chain.files[0].parent.parts
        # The files' own word for their folder holds after a move. A log's may be a relative path.
        stated = last.arguments.get("tensorboard_dir")
        ends = (os.path.join(*parts[n:]) for n in range(len(parts)))  # noqa: PTH118
        for folder in [os.path.normpath(stated)] if stated else ends:
            for run, launch in self._by_folder.get(folder, []):
                if _may_be_one_run(launch, last):
                    return run
        return self._by_losses(chain) if self._without_folder else None

    def _by_losses(self, chain: _Chain) -> LoadedRun | None:
        """Two layouts can have equal losses too, so one log stands for one run only."""
        losses = {step: loss for launch in chain.launches for step, loss in _losses(launch)}
        for place, run in enumerate(self._without_folder):
            launch, equal = run.launches[-1], 0
            for step, loss in _losses(launch):
                if abs(losses.get(step, loss) - loss) > _PRINTED_LOSS:
                    break
                equal += step in losses
            else:
                if equal >= _FEWEST_EQUAL and _may_be_one_run(launch, chain.launches[-1]):
                    return self._without_folder.pop(place)
        return None


def _losses(launch: Launch) -> Iterator[tuple[float, float]]:
    return zip(launch.steps["iteration"], launch.steps["loss"], strict=True)


def _names(folders: list[Path]) -> dict[Path, str]:
    """Name each folder from the one that holds them all."""
    root = os.path.commonpath([folder.parent for folder in folders] or [Path("/")])
    return {folder: printable(str(folder.relative_to(root))) for folder in folders}


def _loaded(chain: _Chain, name: str) -> LoadedRun:
    last = chain.launches[-1]
    as_log = replace(last, dialect="megatron") if last.arguments else last
    [run] = runs_in(JobLog(chain.files, [as_log]), name)
    run.record.dialect = DIALECT
    run.record.trackers = {DIALECT: str(chain.files[0].parent)}
    return replace(run, launches=chain.launches)
