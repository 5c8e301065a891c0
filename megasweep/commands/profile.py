"""`megasweep profile`."""

import argparse
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from typing import TYPE_CHECKING

from megasweep.api.request import add_source_flags
from megasweep.commands.shared.arguments import folder_parser
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from megasweep.analysis.summary.findings import Findings
    from megasweep.analysis.traces.profiles import Profile
    from megasweep.sweeps.planning.result import Plan
    from megasweep.sweeps.spec.records import Run


def _parser() -> argparse.ArgumentParser:
    parser = folder_parser(
        "profile",
        "Take a few steps of one of a sweep's runs again, under a profiler, and show where their "
        "time goes. The run's own results stay as they are. launcher.KEY=VALUE changes the "
        "settings that the sweep was launched with.",
    )
    add = parser.add_argument
    add("overrides", nargs="*", metavar="RUN", help="its name or id (default: the sweep's winner)")
    add("--tool", choices=["torch", "nsys"], default="torch", help="the profiler (default: torch)")
    add("--steps", type=_positive, default=3, metavar="N", help="the steps to trace (default: 3)")
    add(
        "--ranks",
        type=_ranks,
        metavar="0,8",
        help="the ranks to trace (default: one of the first pipeline stage, and one of the last)",
    )
    add("--json", action="store_true", help="print JSON")
    add_source_flags(parser)
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be 1 or more")
    return int(text)


def _ranks(text: str) -> list[int]:
    if not all(word.strip().isdecimal() for word in text.strip("[]").split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} should be ranks with commas, such as 0,8")
    return list(map(int, text.strip("[]").split(",")))


def main(arguments: list[str]) -> int:
    args = _parser().parse_intermixed_args(arguments)
    from megasweep.analysis.report import write_report  # after parsing, for a quick --help
    from megasweep.analysis.summary.profile_table import profile_rows
    from megasweep.analysis.traces.profiles import files_in
    from megasweep.launching.launch import launch

    folder: SweepFolder = args.folder
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        run, plan = _plan(args)
        launch(plan, finish=lambda folder, runs: 0)
        own = SweepFolder(plan.out)
        if plan.launcher.dry_run:
            return 0
        state = own.state(plan.runs[0])
        if not (plan.launcher.wait or state.status.has_ended):
            say(f"Then `megasweep report {shlex.quote(str(folder.root))}` shows the profile.")
            return 0
        if not (files := files_in([home := own.home(plan.runs[0])])):
            cause = state.record.cause or f"it has no trace; to try again, delete {home}"
            say(f"\nThe profile of {run.name}: {state.status}: {cause}\n  log: {state.log}")
            return 1
        findings = _findings(folder)
        profile = next(one for one in findings.profiles if one.planned.id == run.id)
        profile = replace(profile, files=files)
        _show(profile)
        write_report(findings, folder.report_path, folder.root.name)
        say(f"\nReport: {folder.report_path}")
    if args.json:
        print_json({"parts": profile_rows([profile]), "files": list(map(str, files))})
    return 0


def _plan(args: argparse.Namespace) -> tuple["Run", "Plan"]:
    from megasweep.commands.shared.one_run import from_folder, key_of, launcher_of_folder
    from megasweep.launchers.command.snapshots import Snapshots
    from megasweep.ranks.snapshot.guard import some_of
    from megasweep.sweeps.planning.profile_run import plan_profile

    folder: SweepFolder = args.folder
    runs = folder.read().runs
    if all(run.program for run in runs):
        runs[0].require_megatron("profile")
    is_named = any("=" not in word or key_of(word)[0] != "launcher" for word in args.overrides)
    winner = None if is_named or len(runs) == 1 else _winner(folder)
    chosen = from_folder(folder, args.overrides, winner, "launcher")
    run, launcher = chosen.run, launcher_of_folder(chosen, args)
    if ["launcher", "wait"] not in map(key_of, chosen.overrides):
        launcher = replace(launcher, wait=True)
    plan = plan_profile(folder, run, launcher, tool=args.tool, steps=args.steps, ranks=args.ranks)
    say(f"Profiling {run.name}{', the winner,' if winner else ''} with {args.tool}.")
    if changed := Snapshots({}, launcher, {}).changed_since([folder.state(run)]):
        say(f"Warning: {some_of(changed)} changed since the run. The profile is of the new code.")
    return run, plan


def _findings(folder: SweepFolder) -> "Findings":
    from megasweep.analysis.runs.frames import load
    from megasweep.analysis.summary.findings import examine

    return examine(load(folder.root, progress=True))


def _winner(folder: SweepFolder) -> str:
    """Return the id of the run that the report recommends first."""
    findings = _findings(folder)
    if findings.study and findings.is_only_about_loss:
        largest_first = reversed(findings.study.ladders[0].rungs)
        if best := next((rung.best for rung in largest_first if rung.best), None):
            return next(str(point.run_id) for point in best.points if point.loss)
    decisions = sorted(findings.decisions, key=lambda decision: not decision.has_rivals)
    if not (choice := next((d.choice for d in decisions if d.choice), None)):
        raise UsageError(
            "This sweep has no winner, since no run has both a step time and no fault. Name the "
            f"run to profile; `megasweep status {shlex.quote(str(folder.root))}` lists them."
        )
    return choice.configuration.first.run_id


def _show(profile: "Profile") -> None:
    from megasweep.analysis.summary.profile_table import TITLES, device_of, lines_of, notes_on

    say("")
    if profile.ranks:
        print_table(
            [f"{device_of(profile)} ms", *(f">{title}" for title in TITLES)],
            ([line.label, *line.cells] for line in lines_of(profile)),
        )
        say("")
    for text in (*notes_on(profile), *(f"Trace: {file}" for file in profile.files)):
        say(text)
