"""`megasweep tune`: find the fastest layout of one job."""

import sys
from contextlib import redirect_stdout

from megasweep.commands.shared.arguments import config_parser, parse_config_arguments
from megasweep.terminal import print_json


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "tune",
        "Find the fastest layout of one job with a few short runs, here or on Slurm. The budget is "
        "tune.max_runs and tune.max_gpu_hours, and the same command carries on after an interrupt.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--replay", metavar="TABLE.csv", help="search a table of measurements, and launch nothing"
    )
    args = parse_config_arguments(parser, arguments)
    if args.replay is not None:
        from megasweep.tuning import replay  # after parsing, for a quick --help

        return replay.main(args.replay, args.overrides, args.config_dir, args.json)
    from megasweep.tuning.session import tune
    from megasweep.tuning.space import space_of
    from megasweep.tuning.summary import exit_code
    from megasweep.tuning.text import print_summary

    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        space = space_of(args.overrides, config_dir=args.config_dir, config_name=args.config_name)
        summary = tune(space)
    if args.json:
        print_json(summary)
    else:
        print_summary(summary)
    return exit_code(summary)
