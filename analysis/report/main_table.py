"""The columns of the report's first table: the few that differ and matter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megasweep.analysis.comparing.axes import choices_of, varying
from megasweep.analysis.formats import number, plain, signed_percent, significant
from megasweep.analysis.study.ladders import Study
from megasweep.analysis.study.points import FINISHED
from megasweep.analysis.study.run_points import BATCH, LR
from megasweep.analysis.summary.decisions import Entry
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.remedies import status_text

_ROOM, _MARGINS = 48, 2  # in characters, for the settings of a window of 1,280 pixels
_SHORT = {
    "micro_batch_size": "mbs",
    "global_batch_size": "gbs",
    "distributed_optimizer": "dist. opt.",
}


class Cell(NamedTuple):
    text: str = ""
    order: float | None = None  # a figure's value
    aside: str = ""


@dataclass(frozen=True)
class Column:
    key: str
    title: str
    kind: str  # figure, setting or status, which the page styles
    cells: list[Cell]


def _figure(value: float | None, spec: str, aside: str = "") -> Cell:
    if value is None:
        return Cell()
    return Cell(number(value, spec), value, aside)


def _rank(entry: Entry) -> Cell:
    if not (entry.standing and entry.standing.baseline):  # alone, it is neither first nor last
        return Cell()
    return _figure(entry.standing.rank, "d", "tie" * entry.standing.tied)


def _step(entry: Entry) -> Cell:
    value, low, high = entry.configuration.step_ms or (None, None, None)
    return _figure(value, "ms", f"{number(low, 'ms')} to {number(high, 'ms')}" if high else "")


def _speedup(entry: Entry) -> Cell:
    speedup = entry.standing and entry.standing.speedup
    return _figure(speedup.value if speedup else None, ".2f")


def _memory(entry: Entry) -> Cell:
    if any(run.peak_memory_is_early for run in entry.configuration.runs):
        return _figure(entry.peak_gib, "3", "or more")
    spare = entry.spare_gib
    return _figure(entry.peak_gib, "3", f"{spare:,.1f} spare" if spare and spare > 0 else "")


def _gap(entry: Entry) -> Cell:
    evidence = entry.check and entry.check.ruling.evidence
    if not evidence or evidence.gap is None:
        return Cell()
    aside = f"from step {evidence.departs_at:,}" if evidence.departs_at else ""
    text = signed_percent(evidence.gap) if abs(evidence.gap) >= 1e-5 else "0.000%"
    return Cell(text, abs(evidence.gap), aside)


def _loss(entry: Entry, study: Study | None) -> Cell:
    setting = study and study.settings.get(entry.configuration.first.run_id)
    return _figure(setting.loss, ".4f") if setting and setting.outcome == FINISHED else Cell()


def _result(entry: Entry) -> Cell:
    runs, status = entry.configuration.runs, status_text(entry.run)
    alike = sum(status_text(run) == status for run in runs)
    if entry.run.completed:
        return Cell(entry.outcome or status, aside=f"{len(runs)} seeds" * (len(runs) > 1))
    some = f"{alike} of {len(runs)} " * (alike < len(runs))
    return Cell(entry.outcome, aside=some + status) if entry.outcome else Cell(status)


def _rate(entry: Entry) -> Cell:
    mfu = entry.at_its_speed("mfu")
    return _figure(entry.tokens_per_s_per_gpu, ",.0f", f"{mfu:.1%} MFU" if mfu else "")


def _days(entry: Entry) -> Cell:
    if not (entry.job and entry.configuration.typical.has_full_job):
        return Cell()
    days, hours, cost = entry.job
    aside = f"{significant(hours)} GPU-h" if cost is None else f"costs {significant(cost)}"
    return _figure(days, "3", aside)


def _settings(entries: list[Entry]) -> Iterator[Column]:
    """Yield the settings that vary, as far as there is room. The names say the rest."""
    choices, room = [choices_of(entry.configuration.first) for entry in entries], _ROOM
    # In a sweep for loss, the steps and the schedule only follow from these two.
    for key in sorted(varying(choices), key=lambda key: key not in (LR, BATCH)):
        cells = [Cell(plain(own.get(key))) for own in choices]
        width = _MARGINS + max(len(_short(key)) + 1, *(len(cell.text) for cell in cells))
        if width <= min(room, _ROOM // 3):
            room -= width
            yield Column(key, _short(key), "setting", cells)


def _short(key: str) -> str:
    name = key.rpartition(".")[2]
    return _SHORT.get(name, name)


def columns_of(findings: Findings) -> list[Column]:
    """Return the columns that follow the name. One that would be empty is left out."""
    entries, study = findings.entries, findings.study

    def column(key: str, title: str, cell: Callable[[Entry], Cell], kind: str = "figure") -> Column:
        return Column(key, title, kind, list(map(cell, entries)))

    runs = [entry.run for entry in entries]
    unit = "rank" if all(run.device == "cpu" for run in runs) else "GPU"
    group = column("group", "Group", lambda e: _figure(e.contest.group.number, "d"))
    columns = [
        *[group] * (len(set(group.cells)) > 1),
        column("rank", "Rank", _rank),
        column("result", "Result", _result, "status"),
        *_settings(entries),
        column("loss", "Loss", lambda entry: _loss(entry, study)),
        column("step_ms", f"{'Latency' if all(r.is_call for r in runs) else 'Step'} (ms)", _step),
        column("speedup", "Speed\N{NON-BREAKING HYPHEN}up", _speedup),
        column("rate", f"Tokens/s per {unit}", _rate),
        column("job_days", "Full job (days)", _days),
        column("memory_gib", "Peak (GiB)", _memory),
        column("gap", "Loss gap", _gap),
    ]
    unwanted = ("group", "rank", "speedup") if findings.is_only_about_loss else ()
    return [c for c in columns if c.key not in unwanted and any(cell.text for cell in c.cells)]
