"""Choose one run, from a sweep folder or from overrides, for `explain`, `export` and `profile`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megasweep.commands.shared.arguments import config_parser, plan_from
from megasweep.launching.validating import describe, validated
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path
from megasweep.sweeps.planning.plan import Plan
from megasweep.sweeps.spec.naming import find_by_name
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.spec.settings import Launcher
from megasweep.sweeps.store.folder import Manifest, SweepFolder
from megasweep.sweeps.store.saved_launcher import saved_launcher
from megasweep.terminal import warn

_MOST_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Chosen:
    run: Run
    start: Job | None  # the job that makes its starting checkpoint
    folder: SweepFolder  # with overrides, it need not exist
    plan: Plan | None  # None for a run from a folder
    overrides: Sequence[str] = ()  # those that followed a folder


def one_run_parser(command: str, description: str) -> argparse.ArgumentParser:
    """Return a parser whose arguments are what `choose_run` takes."""
    parser = config_parser(command, description)
    parser.usage = "%(prog)s [FLAGS] DIR [RUN]\n       %(prog)s [FLAGS] KEY=VALUE ... [--run RUN]"
    parser.add_argument("--run", help="one of several runs: its name, or the start of its id")
    return parser


def choose_run(args: argparse.Namespace, *, after_folder: str | None = None) -> Chosen:
    """`after_folder` is the one config group whose overrides may follow a folder."""
    words: list[str] = args.overrides
    if words and not _is_override(words[0]):
        return from_folder(SweepFolder(user_path(words[0])), words[1:], args.run, after_folder)
    planned = plan_from(args)
    planned.require_runs()
    run, start = _pick(planned.manifest, args.run)
    alone = validated(replace(planned, runs=[run], rejected=[], filtered=0))
    alone.require_runs()
    describe(alone.validation, warn)
    return Chosen(run=run, start=start, folder=SweepFolder(planned.out), plan=planned)


def key_of(override: str) -> list[str]:
    """Split an override's key: `+launcher.sbatch.mem=0` gives launcher, sbatch and mem."""
    return override.lstrip("+~").partition("=")[0].split(".")


def _is_override(word: str) -> bool:
    deletes_key = word.startswith("~") and "/" not in word
    return ("=" in word or deletes_key) and not SweepFolder(Path(word)).exists()


def from_folder(
    folder: SweepFolder, words: list[str], name: str | None, group: str | None
) -> Chosen:
    manifest = folder.read()
    overrides = [word for word in words if "=" in word and key_of(word)[0] == group]
    names = [word for word in words if word not in overrides] + ([name] if name else [])
    if settings := [word for word in names if "=" in word]:
        key = settings[0].partition("=")[0]
        raise UsageError(f"{key} cannot change a folder's run. Give either a folder or overrides.")
    if len(names) > 1:
        raise UsageError(f"Name one run, not {len(names)}: {', '.join(names)}.")
    run, start = _pick(manifest, names[0] if names else None)
    return Chosen(run=run, start=start, folder=folder, plan=None, overrides=overrides)


def _pick(manifest: Manifest, name: str | None) -> tuple[Run, Job | None]:
    runs = manifest.runs
    if not name and len(runs) > 1:
        lines = [f"{run.id}  {run.name}" for run in runs[:_MOST_LISTED]]
        lines += [f"and {len(runs) - _MOST_LISTED:,} more"] * (len(runs) > _MOST_LISTED)
        raise UsageError(
            f"There are {len(runs):,} runs. Choose one with --run NAME:"
            + "".join(f"\n  {line}" for line in lines)
        )
    run = runs[find_by_name([(run.id, run.name) for run in runs], name or "")]
    return run, next((job for job in manifest.starts if job.id == run.start), None)


def launcher_of_folder(chosen: Chosen, args: argparse.Namespace) -> Launcher:
    """`launcher=NAME` replaces the folder's launcher, and `launcher.KEY=VALUE` changes it."""

    def composed(overrides: Sequence[str]) -> Launcher:
        return plan_from(args, ["hardware=cpu", *overrides]).launcher

    paths = [key_of(override) for override in chosen.overrides]
    if ["launcher"] in paths:
        return composed(chosen.overrides)
    saved = saved_launcher(chosen.folder, defaults=composed([]))
    given = composed([f"launcher={saved.name}", *chosen.overrides])
    changes = {key: getattr(given, key) for _, key, *_ in paths}
    changes |= {key: getattr(saved, key) | changes[key] for _, key, *inner in paths if inner}
    try:
        return replace(saved, **changes)
    except ValueError as error:
        raise UsageError(f"launcher: {error}.") from None
