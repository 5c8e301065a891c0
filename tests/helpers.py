import json
import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

from megasweep.launchers.command.wheel import provide_wheel
from tests.forking import TIMEOUT_S, run_forked

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / "tests" / "programs"
MEGASWEEP = [sys.executable, "-P", "-m", "megasweep"]
# A training of one step whose loss is workload.params.loss, for tests of everything around it.
ECHOED_LOSS = [
    *("hardware=cpu", "workload=command", "workload.command=echo step 1 loss {loss}"),
    *(r"+workload.patterns.iteration=step (\d+)", r"+workload.patterns.loss=loss (\d+)"),
]


def megasweep(*arguments, expect=0, env=None, cwd=None, program=MEGASWEEP):
    """Run the command in a process of its own, as a user would."""
    arguments, env = list(map(str, arguments)), os.environ | (env or {})
    result = (program is MEGASWEEP and run_forked(arguments, env, cwd)) or subprocess.run(
        [*program, *arguments], capture_output=True, text=True, env=env, cwd=cwd, timeout=TIMEOUT_S
    )
    assert result.returncode == expect, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return result


def statuses(folder):
    return json.loads(megasweep("status", folder, "--json").stdout)["runs"]


def run_next_byte(*overrides):
    """The example of a user's own training command, on one rank and on two."""
    Path("examples").symlink_to(ROOT / "examples")
    sweep = ["--config-dir", "examples/conf", "sweep=next_byte", "hardware=cpu", "gpus=1,2"]
    activated = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return megasweep("run", *sweep, *overrides, "out=out", env=activated)


def megatron_env():
    wheel = provide_wheel(print)
    extra = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "1"}
    path = os.pathsep.join(map(str, filter(None, [wheel, os.environ.get("PYTHONPATH")])))
    return os.environ | extra | {"PYTHONPATH": path}


def ask(program, question, env):
    """Give one of tests/programs some JSON, and return the JSON on its last line."""
    result = subprocess.run(
        [sys.executable, PROGRAMS / program],
        input=json.dumps(question),
        capture_output=True,
        text=True,
        # Unbuffered, Python loses the rest of a long write that closing torch's store interrupts.
        env={**(env or os.environ), "PYTHONUNBUFFERED": ""},
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def real_text():
    """Make the dataset `text`, in bytes, from Python's own manual."""
    files = [write(Path("manual", f"{name}.txt"), text) for name, text in topics.items()]
    megasweep("data", "--tokenizer", "bytes", *files, "-o", "text")


def losses(results):
    """A column of losses for each run, by name."""
    steps = results.steps.merge(results.runs[["run_id", "name"]])
    return steps.pivot(index="iteration", columns="name", values="loss")


def flag(run, name):
    return run.argv[run.argv.index(name) + 1]


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def iteration_line(
    iteration, loss, ms=100.0, *, of=4, skipped=0, nan=0, stamp="10:00:00", samples=8
):
    """A step in the format of Megatron's training_log. A loss of None leaves the field out."""
    loss_field = "" if loss is None else f" lm loss: {loss:.6E} |"
    return (
        f" [2026-01-05 {stamp}] iteration {iteration:8d}/{of:8d} |"
        f" consumed samples: {samples:12d} |"
        f" elapsed time per iteration (ms): {ms:.1f} | learning rate: 1.000000E-03 |"
        f" global batch size:     8 |{loss_field} loss scale: 1.0 | grad norm: 1.250 |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nan:3d} |\n"
    )


def arguments_dump(**arguments):
    lines = "".join(
        f"  {key} {'.' * (48 - len(key))} {value}\n" for key, value in arguments.items()
    )
    return f"{'-' * 24} arguments {'-' * 24}\n{lines}{'-' * 20} end of arguments {'-' * 21}\n"
