"""A run's command as it was launched, and one that runs it again from any shell."""

import shlex
import sys

from megasweep.sweeps.config.environment import ATTEMPT_VARIABLE
from megasweep.sweeps.secrets import HIDDEN
from megasweep.sweeps.spec.records import Run
from megasweep.sweeps.store.attempts import Attempt, Record
from megasweep.sweeps.store.folder import State, SweepFolder


def launched_command(run: Run, record: Record) -> str:
    return shlex.join(_without_importer(record.command) or run.argv)


def _without_importer(command: list[str]) -> list[str]:
    """Only its sweep kept that warm."""
    if "--warm" not in command[: command.index("--device") if "--device" in command else 0]:
        return command
    place = command.index("--warm")
    return command[:place] + command[place + 2 :]


def rerun_command(run: Run, state: State, folder: SweepFolder) -> str | None:
    """An exported script asks Slurm for its own nodes, and has its own checkpoints and curves."""
    record = state.record
    if (
        state.attempt
        and record.command
        and (
            run.program
            or not (record.batch or run.flag("--save") or "--tracking" in record.command)
        )
    ):
        return _in_its_shell(run, record, state.attempt)
    if run.program:
        return None
    script, runner = f"run-{run.id}.sh", "sbatch" if record.batch else "bash"
    export = [sys.executable, "-m", "megasweep", "export", str(folder.root), run.id, "-o", script]
    script_format = "sbatch" if record.batch else "torchrun"
    return f"{shlex.join(export)} --format {script_format} && {runner} {script}"


def _in_its_shell(run: Run, record: Record, attempt: Attempt) -> str:
    """Restore the working folder and the environment. A secret has to be exported by the user."""
    words = _without_importer(record.command)
    if record.batch:  # another allocation has other nodes
        words = [w for n, w in enumerate(words) if not (n == 1 and w.startswith("--nodelist="))]
    cwd, search_paths = attempt.shell()
    known = (search_paths | record.env).items()
    variables = [shlex.quote(f"{name}={value}") for name, value in known if value != HIDDEN]
    # Its nodes meet in the attempt's folder, and its command may write there.
    if record.batch or any(ATTEMPT_VARIABLE in word for word in (*words, *record.env.values())):
        fresh = shlex.quote(str(attempt.folder.with_name("again.XXXXXX")))
        variables.append(f'{ATTEMPT_VARIABLE}="$(mktemp -d {fresh})"')
    steps = [f': "${{{name}:?export it first}}"' for name in run.secret_env if name.isidentifier()]
    steps += [shlex.join(["cd", cwd])] if cwd else []
    return f"({' && '.join([*steps, ' '.join(['env', *variables, shlex.join(words)])])})"
