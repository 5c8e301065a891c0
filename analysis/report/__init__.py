"""Write the report, which is one HTML file that needs no network."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from megasweep.analysis import formats
from megasweep.analysis.comparing.accuracy import measures_of, misjudged
from megasweep.analysis.comparing.axes import effects_among
from megasweep.analysis.comparing.configurations import grouped
from megasweep.analysis.report import assets
from megasweep.analysis.report.fp8_figure import fp8_figures
from megasweep.analysis.report.history_figure import MOST_HISTORIES, history_figure
from megasweep.analysis.report.loss_figures import MOST_LONE_CURVES, lone_curves
from megasweep.analysis.report.main_table import columns_of
from megasweep.analysis.report.page_data import frontier_id, page_data
from megasweep.analysis.report.profile_section import about_profiles
from megasweep.analysis.report.sections import explained, runs_to_explain, sections_for
from megasweep.analysis.report.speed_figures import (
    latency_figure,
    prediction_figure,
    scaling_figure,
)
from megasweep.analysis.report.study_figures import ladder_views
from megasweep.analysis.report.svg import shortened
from megasweep.analysis.report.tensor_map import MOST_ROWS, tensor_maps
from megasweep.analysis.runs.compared_run import STOPPED_FROM_OUTSIDE
from megasweep.analysis.study import wording
from megasweep.analysis.study.ladders import Study
from megasweep.analysis.summary.decisions import CRASHED
from megasweep.analysis.summary.findings import Findings
from megasweep.analysis.summary.remedies import cause_text, remedies_in, status_text
from megasweep.analysis.summary.run_table import figures_for
from megasweep.analysis.summary.suggestions import suggestions_for
from megasweep.analysis.summary.tables import run_rows
from megasweep.analysis.verdicts.outputs import details
from megasweep.analysis.verdicts.records import Verdict
from megasweep.sweeps.files import write_atomically
from megasweep.sweeps.spec.naming import rejected_name
from megasweep.version import __version__

_MOST_DECISIONS = 3
_MOST_IN_FULL = 300  # runs; beyond this, what the page says twice would add megabytes
_MOST_CHARTS = 10
_MOST_FULL_JOBS = 20
_MOST_EXPLAINED = 5  # each adds some 15 kB
_NOT_FAILED = ("completed", "pending", "running", "skipped")


def write_report(findings: Findings, path: Path, title: str) -> None:
    scripts, rows = assets.scripts(), run_rows(findings)
    is_large = len(rows) > _MOST_IN_FULL
    page = (
        _templates()
        .get_template("page.html.j2")
        .render(
            title=title,
            version=__version__,
            scripts=scripts,
            allowed_scripts=" ".join(map(assets.allowed_by_hash, scripts)),
            library_styles=assets.library_styles(),
            data=page_data(findings),
            findings=findings,
            judgement=findings.judgement,
            entries=findings.entries,
            columns=columns_of(findings),
            rows=rows,
            is_large=is_large,
            figures=figures_for(rows),
            sections=list(sections_for(findings, is_large=is_large)),
            peaks=sorted({(r["hardware"] or "", r["peak_tflops"]) for r in rows if r["mfu"]}),
            **_about_loss(findings.study),
            **_about_speed(findings),
            **about_profiles(findings, path),
            **_about_the_model(findings),
            **_about_failures(findings),
        )
    )
    write_atomically(path, page)


def write_study(study: Study, path: Path, title: str) -> None:
    """Write the report of a table, which has no runs to show."""
    template = _templates().get_template("study.html.j2")
    write_atomically(path, template.render(title=title, version=__version__, **_about_loss(study)))


def _about_loss(study: Study | None) -> dict[str, Any]:
    views = list(ladder_views(study)) if study else []
    return {"study": study, "ladder_views": views, "wording": wording}


def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        lstrip_blocks=True,
    )
    numbers = ("count", "number", "percent", "plain", "signed_percent", "significant", "size_text")
    others = (
        formats.abbreviated,
        details,
        rejected_name,
        shortened,
        status_text,
        cause_text,
        frontier_id,
    )
    environment.filters.update({name: getattr(formats, name) for name in numbers})
    environment.filters.update({function.__name__: function for function in others})
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment


def _about_speed(findings: Findings) -> dict[str, Any]:
    planned, measures = findings.results.planned, measures_of(findings.runs)
    decided = [d for d in findings.decisions if d.has_rivals]
    if findings.study:  # it answers for those that speed cannot decide
        decided = [d for d in decided if not d.differs_only_in_training]
    is_only_one = len(findings.decisions) == 1
    too_large = [d for d in findings.decisions if d.nothing_fits and (d.entries[1:] or is_only_one)]
    with_jobs = (entry for entry in findings.fastest_usable if entry.job)
    explainable = runs_to_explain(findings)
    return {
        "decided": decided,
        "full_jobs": [e for e in with_jobs if e.configuration.typical.has_full_job],
        "most_full_jobs": _MOST_FULL_JOBS,
        "too_large": too_large[:_MOST_DECISIONS],
        "suggestions": [(d, suggestions_for(d, planned)) for d in decided[:_MOST_DECISIONS]],
        "effects_in": lambda d: list(
            effects_among(
                sorted((e.configuration for e in d.entries), key=lambda c: c.first.simplicity)
            )
        ),
        "scaling_figure": scaling_figure(findings.scaling),
        "latency_charts": [(c, latency_figure(c)) for c in findings.charts[:_MOST_CHARTS]],
        "measures": measures,
        "misjudged": misjudged(findings.runs),
        "prediction_figure": prediction_figure(measures),
        "explainable": explainable,
        "explanations": {r: explained(planned[r.run_id]) for r in explainable[:_MOST_EXPLAINED]},
    }


def _about_the_model(findings: Findings) -> dict[str, Any]:
    alone = (g.runs[0] for g in findings.groups if len(g.runs) == 1 < len(findings.runs))
    loners = [run for run in alone if run.has_losses]
    outcomes = grouped(findings.entries, lambda entry: entry.outcome)
    passed = (check for check in findings.judgement.checks if check.verdict == Verdict.PASS)
    return {
        "outcomes": outcomes,
        "crashed": {entry.check for entry in outcomes.get(CRASHED, [])},
        "confirmed": {run for c in passed if c.reference for run in c.reference.runs},
        "tensor_maps": tensor_maps(findings.judgement),
        "most_map_rows": MOST_ROWS,
        "fp8_figures": fp8_figures(findings.judgement),
        "history_figure": history_figure(findings.histories),
        "most_histories": MOST_HISTORIES,
        "loners": loners,
        "most_lone_curves": MOST_LONE_CURVES,
        "lone_curves": lone_curves(loners),
    }


def _about_failures(findings: Findings) -> dict[str, Any]:
    unfinished = (run for run in findings.runs if run.status not in _NOT_FAILED)
    failed = sorted(unfinished, key=lambda run: run.status in (*STOPPED_FROM_OUTSIDE, "pruned"))
    return {
        "statuses": Counter(map(status_text, findings.runs)),
        "failures": grouped(failed, status_text),
        "remedies": dict(pair for one in findings.decisions for pair in remedies_in(one)),
        "entry_of": {run: e for e in findings.entries for run in e.configuration.runs},
    }
