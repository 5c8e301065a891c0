"""`megasweep report`."""

import argparse
from pathlib import Path

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.folder import SweepFolder
from megasweep.terminal import say


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megasweep report", description="Write one offline HTML report."
    )
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a sweep folder, a log or a folder of logs",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html, in the sweep's folder if there is just one, or else here",
    )
    args = parser.parse_intermixed_args(arguments)
    from megasweep.analysis.frames import load  # after parsing, so that --help is quick
    from megasweep.analysis.report import write_report

    paths = [user_path(path) for path in args.paths]
    sweep = SweepFolder(paths[0])
    default = sweep.report_path if len(paths) == 1 and sweep.exists() else Path("report.html")
    output = user_path(args.output or default)
    results = load(*paths)
    if output.exists() and output.suffix not in (".html", ".htm"):
        raise UsageError(f"-o {output} exists, and is no HTML file. Name one that ends in .html.")
    output.parent.mkdir(parents=True, exist_ok=True)
    write_report(results, output, paths[0].resolve().name if len(paths) == 1 else "Training runs")
    say(f"Report: {output}")
    return 0
