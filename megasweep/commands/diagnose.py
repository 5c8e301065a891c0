"""`megasweep diagnose`."""

import sys
from contextlib import redirect_stdout

from megasweep.commands.shared.arguments import (
    add_config_arguments,
    parse_config_arguments,
    plan_from,
)
from megasweep.commands.shared.judging import give_verdict, tolerances_in, verdict_parser
from megasweep.terminal import say


def main(arguments: list[str]) -> int:
    parser = verdict_parser(
        "diagnose",
        "Run a few steps of each layout beside the unsplit model, and name the tensor at which a "
        "layout first goes wrong. Given several checkouts or images, it holds them to the first.",
        judges_curves=False,
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--no-twins", action="store_true", help="do not also run each in fp32, from a sharp start"
    )
    args = parse_config_arguments(parser, arguments)
    tolerances = tolerances_in(args)
    from megasweep.analysis.report import write_report  # after parsing, for a quick --help
    from megasweep.analysis.runs.frames import load
    from megasweep.analysis.summary.findings import examine
    from megasweep.diagnosing.judging import judge
    from megasweep.diagnosing.planning import plan_diagnosis
    from megasweep.launching.launch import launch
    from megasweep.sweeps.store.folder import SweepFolder

    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        keeps_init = any("init_method_std=" in line for line in args.overrides)
        diagnosis = plan_diagnosis(
            plan_from(args), keeps_init=keeps_init, with_twins=not args.no_twins
        )
        say(f"Diagnosing with {' '.join(diagnosis.changes) or 'the given settings'}.")
        launch(diagnosis.plan, finish=lambda folder, runs: 0)
        if diagnosis.plan.launcher.dry_run:
            return 0
        folder = SweepFolder(diagnosis.plan.out)
        results = load(folder.root, progress=True)
        findings = examine(results, judge=lambda runs: judge(diagnosis, runs, tolerances))
        write_report(findings, folder.report_path, folder.root.name)
        say(f"Report: {folder.report_path}\n")
    return give_verdict(findings.judgement, args, "diagnose", [results])
