"""`megasweep report`."""

import argparse
import gc
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from megasweep.analysis.formats import abbreviated, count, significant
from megasweep.analysis.notices import stand_in_notices
from megasweep.commands.shared.judging import (
    refuse_to_overwrite,
    share,
    skipped_lines,
    tolerances_in,
)
from megasweep.sweeps.errors import UsageError, choices, either
from megasweep.sweeps.files import user_path
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.terminal import print_table, say

if TYPE_CHECKING:
    from megasweep.analysis.runs.frames import Results
    from megasweep.analysis.summary.findings import Findings

_MOST_JOBS = 20
_PAGES = (".html", ".htm")
_EXPORTS = (".csv", ".parquet", ".json", ".md")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megasweep report", description="Write one offline HTML report, or its tables."
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a sweep folder, a log or a folder of logs")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help=f"a {either([_PAGES[0], *_EXPORTS])} file "
        "(default: report.html, in the sweep's folder if there is just one, or else here)",
    )
    add("--table", metavar="NAME", help="the table to export, such as runs, fp8 or steps")
    add("--baseline", metavar="RUN", help="the run that speed-ups are over (default: the simplest)")
    add("--reference", metavar="RUN", help="the run that all others are held to, as in check")
    add("--hardware", metavar="NAME", help="the GPU of logs that do not name theirs, such as h100")
    add("--peak-tflops", type=float, metavar="N", help="one GPU's dense bf16 peak, for MFU")
    add("--tokens", metavar="N", help="the full job's, such as 1T, for its days and GPU-hours")
    add("--gpu-hour-price", type=float, metavar="PRICE", help="for the full job's cost")
    add("--margin", type=share, metavar="SHARE", help="the gap in loss that verdicts allow")
    return parser


def main(arguments: list[str]) -> int:
    args = _parser().parse_intermixed_args(arguments)
    gc.set_threshold(100_000)  # nearly all that a report makes lives until it ends
    from megasweep.analysis.runs.frames import load  # after parsing, for a quick --help
    from megasweep.analysis.summary.findings import examine

    tolerances = tolerances_in(args)
    paths = list(map(user_path, args.paths))
    output = _output(args.output, paths)
    _check_table(args.table, output)
    results = load(
        *paths,
        hardware=args.hardware,
        peak_tflops=args.peak_tflops,
        progress=True,
        tokens=args.tokens,
        gpu_hour_price=args.gpu_hour_price,
    )
    refuse_to_overwrite("-o", output, results)
    findings = examine(results, args.baseline, tolerances, reference=args.reference)
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.suffix.lower() in _PAGES:
        from megasweep.analysis.report import write_report

        write_report(findings, output, paths[0].name if len(paths) == 1 else "Training runs")
    else:
        from megasweep.analysis.summary.exports import export

        export(findings, output, args.table)
    _summarise(results, args.hardware)
    if args.tokens or args.gpu_hour_price is not None:
        _say_full_job(findings)
    say(f"Report: {output}")
    return 0


def _output(given: str | None, paths: list[Path]) -> Path:
    sweep = SweepFolder(paths[0])
    default = sweep.report_path if len(paths) == 1 and sweep.exists() else "report.html"
    output = user_path(given or default)
    if output.suffix.lower() not in (*_PAGES, *_EXPORTS) or output.is_dir():
        raise UsageError(f"-o {output} must name a {either([_PAGES[0], *_EXPORTS])} file.")
    return output


def _check_table(table: str | None, output: Path) -> None:
    from megasweep.analysis.summary.tables import TABLES

    if table and table not in TABLES:
        raise UsageError(f"Unknown table {table!r}. {choices(table, TABLES)}")
    if table and output.suffix.lower() in _PAGES:
        raise UsageError(f"--table exports one table. Add -o {table}.csv, or another format.")


def _summarise(results: "Results", hardware: str | None) -> None:
    runs = results.runs
    statuses = ", ".join(f"{n} {status}" for status, n in Counter(runs["status"]).most_common())
    say(f"{count(len(runs), 'run')}: {statuses}.")
    for line in (*skipped_lines(results), *stand_in_notices(runs["stand_in_kernels"])):
        say(line)
    if hardware and runs.loc[runs["hardware"] == hardware, "peak_tflops"].isna().any():
        say(f"The peak of {hardware} is not known, so MFU is empty. Give it with --peak-tflops.")


def _say_full_job(findings: "Findings") -> None:
    rows = [
        [
            abbreviated(e.configuration.typical.job_tokens or 0, trimmed=True),
            e.run.gpus,
            *map(significant, job),
            e.name,
        ]
        for e in findings.fastest_usable
        if (job := e.job)
    ]
    if not rows:
        say("No run shows its step time, batch, sequence and GPUs, so the full job is unknown.")
        return
    say("The full job, at the measured step time of each GPU count's fastest usable run:")
    print_table([">tokens", ">gpus", ">days", ">GPU-hours", ">cost", "run"], rows[:_MOST_JOBS])
    if len(rows) > _MOST_JOBS:
        say(f"And {len(rows) - _MOST_JOBS:,} more.")
