"""Where each profiled step's time went, as rows for the report, the terminal and the exports."""

from typing import Any, NamedTuple

from megasweep.analysis.formats import number
from megasweep.analysis.traces.profiles import Profile
from megasweep.analysis.traces.step_parts import StepParts

TITLES = ("step", "compute", "exposed communication", "pipeline bubble", "rest")
PROFILE_COLUMNS = ("run_id", "name", "device", "kind", "rank", "stage", *StepParts._fields, "trace")


class Line(NamedTuple):
    kind: str  # traced, unprofiled or predicted
    label: str
    parts: StepParts
    rank: int | None = None
    stage: int | None = None
    trace: str | None = None

    @property
    def cells(self) -> list[str]:
        """The step in milliseconds, and then each part with its share."""
        step = self.parts.step_ms
        parts = ("" if ms is None else f"{number(ms, 'ms')} ({ms / step:.0%})" for ms in self.parts)
        return [number(step, "ms"), *list(parts)[1:]]


def device_of(profile: Profile) -> str:
    return "CPU" if profile.planned.device == "cpu" else "GPU"


def lines_of(profile: Profile) -> list[Line]:
    lines = []
    for trace, rank, stage, parts, _ in profile.ranks:
        if parts:
            label = "traced" + ("" if rank is None else f", rank {rank}")
            label += f", stage {stage}" if stage is not None and profile.planned.pp > 1 else ""
            lines.append(Line("traced", label, parts, rank, stage, str(trace)))
    if step_ms := profile.run.step_ms_median:
        lines.append(Line("unprofiled", "without the profiler", StepParts(step_ms)))
    if predicted := profile.predicted:
        lines.append(Line("predicted", "predicted", predicted))
    return lines


def notes_on(profile: Profile) -> list[str]:
    """Say why a line or a part is missing."""
    notes = [
        f"{one.trace.name} gives no parts: {one.problem}." for one in profile.ranks if one.problem
    ]
    if not profile.ranks:
        return ["Only the traces of PyTorch's profiler are divided into parts."]
    if profile.planned.device == "cpu":
        notes.append("No step time is predicted on a CPU, and these shares say little of a GPU's.")
    elif not profile.predicted:
        notes.append("No step time was predicted for this run.")
    return notes


def profile_rows(profiles: list[Profile]) -> list[dict[str, Any]]:
    return [
        {key: fields[key] for key in PROFILE_COLUMNS}
        for profile in profiles
        for line in lines_of(profile)
        for fields in [vars(profile.run) | line._asdict() | line.parts._asdict()]
    ]
