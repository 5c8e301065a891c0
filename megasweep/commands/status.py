"""`megasweep status`."""

import argparse
from pathlib import Path
from typing import Any

from megasweep.analysis.megatron_log import latest_iteration
from megasweep.sweeps.folder import SweepFolder
from megasweep.sweeps.records import Run
from megasweep.terminal import print_json, print_table


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megasweep status", description="Show where each run of a sweep stands."
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the sweep's out= folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(arguments)
    folder = SweepFolder(args.folder.expanduser().absolute())
    rows = [_row(folder, run) for run in folder.read().runs]
    if args.json:
        print_json({"runs": rows})
    else:
        keys = ["id", "name", "status", "last_iteration", "attempts", "cause"]
        titles = ["id", "run", "status", ">iteration", ">attempts", "cause"]
        print_table(titles, ([row[key] for key in keys] for row in rows))
    return 0


def _row(folder: SweepFolder, run: Run) -> dict[str, Any]:
    state = folder.state(run)
    reached = latest_iteration(state.log) if state.log else None
    return {
        "id": run.id,
        "name": run.name,
        "status": state.status,
        "attempts": state.attempt.number if state.attempt else 0,
        "last_iteration": reached and reached[0],
        "cause": state.record.cause,
        "log": state.log and str(state.log),
    }
