"""`megasweep selftest`."""

import sys
from contextlib import redirect_stdout

from megasweep.commands.shared.arguments import config_parser, parse_config_arguments
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import PRIMARY
from megasweep.terminal import print_json, say


def main(arguments: list[str]) -> int:
    parser = config_parser(
        "selftest",
        "Show with tiny runs that Megatron and Transformer Engine train correctly, here or with "
        "launcher=slurm. It takes the settings hardware, gpus, image, launcher, megatron, env "
        "and out.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--only", action="append", metavar="CASES", help="run only these, such as sp,fp8_hybrid"
    )
    args = parse_config_arguments(parser, arguments)
    if args.config_name != PRIMARY:
        raise UsageError(
            "A selftest chooses its own runs, so it takes no --config-name. Give your hardware= "
            "and launcher= files with --config-dir."
        )
    from megasweep.selftest.planning import plan_selftest  # after parsing, for a quick --help
    from megasweep.selftest.results import Outcome
    from megasweep.selftest.session import TEXT_FILE, run_selftest
    from megasweep.selftest.summary import text_of

    only = [name.strip() for names in args.only or () for name in names.split(",")]
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        test = plan_selftest(args.overrides, args.config_dir, only)
        summary = run_selftest(test)
        if not test.plan.launcher.dry_run:
            say(f"\nReport: {test.plan.out / 'report.html'}")
            say(f"To paste into a bug report, the rest is also in {test.plan.out / TEXT_FILE}")
    if args.json:
        print_json(summary | {"text": text_of(summary)})
    else:
        say(f"\n{text_of(summary)}")
    return 1 if summary["result"] == Outcome.FAILED else 0
