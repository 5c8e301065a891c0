"""The JSON that the page's scripts filter, compare and plot."""

import base64
import csv
import io
import json
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from megasweep.analysis.comparing.axes import choices_of
from megasweep.analysis.formats import number, plain
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.summary.decisions import Decision, Entry
from megasweep.analysis.summary.exports import csv_text
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.remedies import status_text
from megasweep.analysis.summary.tables import TABLES

_POINTS_IN_ALL, _FEWEST_POINTS, _MOST_POINTS = 400_000, 100, 5_000
_JUMPS = 10
_LARGEST = 1e30  # a float32 holds little more
_FIGURES = {
    "Step (ms)": ("step_ms_median", "ms"),
    "Peak memory (MiB)": ("peak_memory_mb", ",.0f"),
    "Final loss": ("final_loss", ".5f"),
    "Validation loss": ("val_loss", ".5f"),
}


def page_data(findings: Findings) -> dict[str, Any]:
    """Runs share their lists of steps and their settings, which they name by position."""
    choices = {run: {k: plain(v) for k, v in choices_of(run).items()} for run in findings.runs}
    first, *others = choices.values()
    shared = {k: v for k, v in first.items() if all(own.get(k) == v for own in others)}
    own = {run: {k: v for k, v in choices[run].items() if k not in shared} for run in choices}
    points = min(max(_POINTS_IN_ALL // len(choices), _FEWEST_POINTS), _MOST_POINTS)
    steps: dict[Hashable, int] = {}
    settings: dict[Hashable, int] = {}
    runs = [
        _run(run, findings)
        | _curve(run, points, steps)
        | {"settings": settings.setdefault(json.dumps(own[run]), len(settings))}
        for run in findings.runs
    ]
    header, *lines = _csv_lines(csv_text(TABLES["configurations"](findings)))
    return {
        "runs": runs,
        "steps": list(steps),
        "settings": [json.loads(str(text)) for text in settings],
        "shared": shared,
        "figures": ["Status", *_FIGURES],
        "entries": [
            _entry(entry, own[entry.configuration.first]) | {"csv": line}
            for entry, line in zip(findings.entries, lines, strict=True)
        ],
        "csvHeader": header,
        "frontiers": {
            frontier_id(d): found for d in findings.decisions if (found := frontier_points(d))
        },
    }


def _run(run: ComparedRun, findings: Findings) -> dict[str, Any]:
    departures = (c.ruling.evidence.departs_at for c in findings.judgement.by_run.get(run, []))
    figures = (number(getattr(run, name), spec) for name, spec in _FIGURES.values())
    return {
        "id": run.run_id,
        "name": run.name,
        "seed": plain(run.seed) or None,
        "reference": None if run.is_reference else run.reference and run.reference.run_id,
        "departs": next(departures, None),
        "figures": [status_text(run), *figures],
    }


def _curve(run: ComparedRun, points: int, steps: dict[Hashable, int]) -> dict[str, Any]:
    """Thin a long curve to multiples of a power of two, which other curves then have too."""
    known = np.isfinite(run.curve.loss)
    iteration, loss = run.curve.iteration[known], run.curve.loss[known].clip(-_LARGEST, _LARGEST)
    jumps = None
    if len(loss) > points:
        stride = 2 ** math.ceil(math.log2(len(loss) / points))
        even = np.flatnonzero(iteration // run.curve.spacing % stride == 0)[:points]
        kept = np.unique([0, *even, len(loss) - 1])
        others = np.setdiff1d(np.argsort(np.diff(loss))[-_JUMPS:] + 1, kept)
        jumps = [(int(iteration[n]), float(f"{loss[n]:.7g}")) for n in others]
        iteration, loss = iteration[kept], loss[kept]
    return {
        "steps": steps.setdefault(tuple(iteration.tolist()), len(steps)),
        "loss": base64.b64encode(loss.astype("<f4").tobytes()).decode(),
        "jumps": jumps,
    }


def _entry(entry: Entry, settings: dict[str, str]) -> dict[str, Any]:
    runs, step_ms = entry.configuration.runs, entry.configuration.step_ms
    statuses = sorted({text for run in runs for text in (run.status, status_text(run))})
    causes = {run.cause[:200] for run in runs if run.cause}
    words = [entry.name, entry.outcome or "", *statuses, *sorted(causes), *settings.values()]
    figures = {
        "status": statuses,
        "verdict": entry.outcome,
        "rank": entry.standing and entry.standing.rank,
        "group": entry.contest.group.number,
        "step_ms": step_ms and step_ms.value,
        "memory_gib": entry.peak_gib,
        "job_days": entry.job and entry.job.days,
    }
    return {
        # A tick picks the first, whose seed other configurations are the likeliest to share.
        "runs": [run.run_id for run in sorted(runs, key=lambda run: not run.has_losses)],
        "words": " ".join(words).lower(),
        "values": figures | settings,
    }


def _csv_lines(text: str) -> list[str]:
    """Split a CSV into its rows, whose cells may hold line breaks."""
    lines = []
    for row in csv.reader(io.StringIO(text, newline="")):
        csv.writer(line := io.StringIO()).writerow(row)
        lines.append(line.getvalue())
    return lines


def frontier_id(decision: Decision) -> str:
    return f"frontier-{decision.contest.group.number}-{decision.contest.gpus}"


def frontier_points(decision: Decision) -> list[dict[str, Any]]:
    """Return nothing unless two ways to run have both a speed and a peak."""

    def kind(entry: Entry) -> str:
        if entry is decision.choice:
            return "choice"
        if entry in decision.frontier:
            return "frontier"
        return "excluded" if entry.objection else "usable"

    points = [
        {"name": e.name, "run": e.run.run_id, "gib": e.peak_gib, "rate": rate, "kind": kind(e)}
        for e in decision.entries
        if e.peak_gib and (rate := e.tokens_per_s_per_gpu)
    ]
    return points if len(points) > 1 and not decision.differs_only_in_training else []
