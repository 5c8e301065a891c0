"""The findings as flat tables, under the names by which they are exported."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import pandas as pd

from megasweep.analysis.comparing.accuracy import peak_gib, step_ms
from megasweep.analysis.comparing.axes import choices_of, varying
from megasweep.analysis.comparing.ranking import Contest, Standing
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.runs.timing import Estimate
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.profile_table import PROFILE_COLUMNS, profile_rows
from megasweep.sweeps.spec.budget import JobCost
from megasweep.sweeps.spec.flag_homes import with_former_keys
from megasweep.sweeps.spec.records import Rejected

Row = dict[str, Any]  # of a table, whose columns depend on the runs' settings

RANK_COLUMNS = {
    **dict.fromkeys(("group", "rank"), "Int64"),
    "tied": "boolean",
    **dict.fromkeys(("baseline", "configuration"), "object"),
    **{
        name + end: "float64"
        for name in ("speedup", "configuration_step_ms")
        for end in ("", "_low", "_high")
    },
}
_NESTED = ("settings", "versions", "arguments", "environment", "audit", "work", "checks")
_TWIN_COLUMNS = (
    *("run_id", "name", "fp8", "status", "twin_id", "twin", "twin_status"),
    *("step_ms_median", "twin_step_ms_median", "speedup", "speedup_low", "speedup_high", "tied"),
    *("peak_memory_mb", "twin_peak_memory_mb", "memory_ratio", "stand_in_kernels"),
)
_SCALING_COLUMNS = (
    *("series", "kind", "group", "variant", "gpus"),
    *("run_id", "name", "step_ms_median", "tokens_per_s_per_gpu", "efficiency"),
    "stand_in_kernels",
)


def run_rows(findings: Findings) -> list[Row]:
    """Return `Results.runs` with the comparisons, and a column for each setting and version."""
    ranks = rank_rows(findings.contests)
    recommended = filter(None, (decision.recommended for decision in findings.decisions))
    chosen = {run for entry in recommended for run in entry.configuration.runs}
    return [
        {
            **{k: v for k, v in run.row.items() if k not in _NESTED},
            **ranks[run],
            "verdict": next((str(c.verdict) for c in findings.judgement.by_run.get(run, [])), None),
            "reference": run.reference and run.reference.name,
            "largest_loss_gap": run.largest_gap,
            "pred_step_time_error": pair.error if (pair := step_ms(run)) else None,
            "pred_peak_mem_error": pair.error if (pair := peak_gib(run)) else None,
            "recommended": run in chosen,
            **run.settings,
            **{f"versions.{name}": version for name, version in run.versions.items()},
        }
        for run in findings.runs
    ]


def rank_rows(contests: list[Contest]) -> dict[ComparedRun, Row]:
    """Return `RANK_COLUMNS`, which are the same for all the timed seeds of a configuration."""
    standings = {s.run: s for contest in contests for s in contest.standings}
    groups = dict.fromkeys(contest.group for contest in contests)
    homes = {run: c for group in groups for c in group.configurations for run in c.runs}
    return {
        run: {
            "group": group.number,
            **_standing(standings.get(run)),
            "configuration": homes[run].name if run in homes else None,
            **_estimate(
                "configuration_step_ms", standings[run].step_ms if run in standings else None
            ),
        }
        for group in groups
        for run in group.runs
    }


def configuration_rows(findings: Findings) -> list[Row]:
    """Return the report's first table, with a column for each setting that varies."""
    choices = {entry: choices_of(entry.configuration.first) for entry in findings.entries}
    keys = varying(choices.values())
    return [
        {
            "name": entry.name,
            "group": decision.contest.group.number,
            "seeds": len(entry.configuration.runs),
            "completed": sum(run.completed for run in entry.configuration.runs),
            "status": entry.run.status,
            "verdict": entry.outcome,
            "recommended": entry is decision.recommended,
            **_standing(entry.standing),
            **_estimate("step_ms", entry.configuration.step_ms),
            "tokens_per_s_per_gpu": entry.tokens_per_s_per_gpu,
            "job_tokens": entry.configuration.typical.job_tokens,
            **{f"job_{name}": getattr(entry.job, name, None) for name in JobCost._fields},
            "mfu": entry.at_its_speed("mfu"),
            "peak_memory_mb": entry.configuration.peak_memory_mb,
            "spare_memory_mb": None if entry.spare_gib is None else 1024 * entry.spare_gib,
            "on_frontier": entry in decision.frontier,
            "reference": entry.check and entry.check.reference and entry.check.reference.name,
            "loss_gap": entry.check and entry.check.ruling.evidence.gap,
            "departs_at": entry.check and entry.check.ruling.evidence.departs_at,
            "stand_in_kernels": entry.run.stand_in_kernels,
            **{key: choices[entry].get(key) for key in keys},
        }
        for decision in findings.decisions
        for entry in decision.entries
    ]


def _standing(standing: Standing | None) -> Row:
    if standing and not standing.baseline:  # alone, it is neither first nor last
        standing = None
    return {
        "rank": standing and standing.rank,
        "tied": standing and standing.tied,
        "baseline": standing and standing.baseline and standing.baseline.name,
        **_estimate("speedup", standing.speedup if standing else None),
    }


def _estimate(name: str, estimate: Estimate | None) -> Row:
    value, low, high = estimate or (None, None, None)
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _twins(findings: Findings) -> pd.DataFrame:
    rows = [
        {
            **twins.fp8.row,
            **{f"twin_{name}": value for name, value in twins.plain.row.items()},
            "twin_id": twins.plain.run_id,
            "twin": twins.plain.name,
            **_estimate("speedup", twins.speedup),
            "tied": twins.tied,
            "memory_ratio": twins.memory_ratio,
        }
        for twins in findings.twins
    ]
    return pd.DataFrame(rows, columns=list(_TWIN_COLUMNS), dtype=object)


def _scaling(findings: Findings) -> pd.DataFrame:
    rows = [
        point.run.row
        | {"series": number, "kind": series.kind, "group": series.group.number}
        | {"variant": series.variant, "efficiency": point.efficiency}
        for number, series in enumerate(findings.scaling, 1)
        for point in series.points
    ]
    return pd.DataFrame(rows, columns=list(_SCALING_COLUMNS), dtype=object)


def _rejected(findings: Findings) -> pd.DataFrame:
    rows = list(map(vars, findings.results.rejected))
    return pd.DataFrame(rows, columns=[field.name for field in fields(Rejected)], dtype=object)


def _level_changes(findings: Findings) -> pd.DataFrame:
    rows = [
        (c.name, c.measure, c.occasion.configuration.first.origin, c.before, c.after)
        for c in findings.level_changes
    ]
    columns = ["name", "measure", "origin", "before", "after"]
    return pd.DataFrame(rows, columns=columns, dtype=object)


TABLES: dict[str, Callable[[Findings], pd.DataFrame]] = {
    "runs": lambda findings: pd.DataFrame(map(with_former_keys, run_rows(findings)), dtype=object),
    "configurations": lambda findings: pd.DataFrame(configuration_rows(findings), dtype=object),
    "fp8": _twins,
    "scaling": _scaling,
    "level_changes": _level_changes,
    "profiles": lambda findings: pd.DataFrame(
        profile_rows(findings.profiles), columns=list(PROFILE_COLUMNS), dtype=object
    ),
    "rejected": _rejected,
    "skipped": lambda findings: findings.results.skipped,
    "steps": lambda findings: findings.results.steps,
    "validations": lambda findings: findings.results.validations,
    "memory": lambda findings: findings.results.memory,
    "timers": lambda findings: findings.results.timers,
}
SUMMARY_TABLES = ("runs", "fp8", "scaling", "rejected", "skipped")
