"""`megasweep study`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from megasweep.analysis.formats import count
from megasweep.commands.shared.judging import output_path, refuse_to_overwrite, skipped_lines
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.spec.fields import large_count
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.terminal import print_json, say, warn

if TYPE_CHECKING:
    from megasweep.analysis.study.ladders import Study
    from megasweep.analysis.summary.findings import Findings

_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods")  # the reader says how to save a workbook
_EXAMPLE = "params=7e9,tokens=1.4e11"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megasweep study",
        description="Find the best learning rate and batch size at each size, fit scaling laws, "
        "and forecast the settings and the loss of a larger model.",
        epilog="The exit code is 2 if the data cannot determine a loss that --at asks for.",
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a sweep folder, logs, or a CSV of final losses")
    add(
        "--at",
        action="append",
        default=[],
        metavar="params=N,tokens=D",
        help="a model to forecast, such as params=7B,tokens=1.4e11; may be repeated",
    )
    add("--json", action="store_true", help="print JSON")
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="the report (default: report.html, in the sweep's folder or else here)",
    )
    return parser


def main(arguments: list[str]) -> int:
    args = _parser().parse_intermixed_args(arguments)
    targets = list(map(_target, args.at))
    from megasweep.analysis.report import write_report, write_study  # late, for a quick --help
    from megasweep.analysis.study.as_json import as_json
    from megasweep.launching.best_settings import print_study

    paths = list(dict.fromkeys(map(user_path, args.paths)))
    output = _output(args.output, paths)
    study, findings = _read(paths, targets, output)
    output.parent.mkdir(parents=True, exist_ok=True)
    title = paths[0].name if len(paths) == 1 else "Training runs"
    if findings:
        write_report(findings, output, title)
    else:
        write_study(study, output, title)
    if args.json:
        print_json(as_json(study) | {"report": str(output)})
    else:
        runs = sum(len(series.points) for series in study.series)
        say(f"{count(runs, 'run')} in {', '.join(path.name for path in paths)}")
        print_study(study, with_refusals=True)
        say(f"\nReport: {output}")
    for forecast in study.forecasts:
        if forecast.loss is None:
            raise UsageError(f"The loss cannot be forecast. {forecast.refusals['loss']}")
    return 0


def _target(text: str) -> tuple[float, float]:
    pairs = [[word.strip() for word in part.partition("=")] for part in text.split(",")]
    if sorted(name for name, *_ in pairs) != ["params", "tokens"]:
        raise UsageError(f"--at {text} should give params and tokens, as in --at {_EXAMPLE}.")
    values = {}
    for name, _, value in pairs:
        try:
            values[name] = large_count(value)
        except ValueError as error:
            raise UsageError(f"--at has {name}={value}, but {error}.") from None
    return values["params"], values["tokens"]


def _output(given: str | None, paths: list[Path]) -> Path:
    sweep = SweepFolder(paths[0])
    default = sweep.report_path if len(paths) == 1 and sweep.exists() else "report.html"
    output = output_path("-o", given or str(default))
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"-o {output} must name a .html file. --json prints the figures.")
    return output


def _read(
    paths: list[Path], targets: list[tuple[float, float]], output: Path
) -> tuple["Study", "Findings | None"]:
    from megasweep.analysis.runs.frames import load
    from megasweep.analysis.study.reading import study_of
    from megasweep.analysis.summary.findings import examine

    tables = [path for path in paths if path.suffix.lower() in _TABLES and not path.is_dir()]
    if not (others := [path for path in paths if path not in tables]):
        return study_of([], tables, targets), None
    results = load(*others, progress=True)
    refuse_to_overwrite("-o", output, results)
    for line in skipped_lines(results):
        warn(line)
    findings = examine(results, study=lambda runs: study_of(runs, tables, targets))
    assert findings.study is not None
    return findings.study, findings
