"""A user's own command, and a user's own workload."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import psutil
import pytest

import megasweep as api
from tests.helpers import ROOT, megasweep, run_next_byte, write

pytestmark = pytest.mark.training


def test_a_command_is_read_by_its_own_patterns_and_judged():
    run_next_byte()
    results = api.load("out")
    assert list(results.runs.dp) == [1, 2]
    for run in results.runs.itertuples():
        printed = re.findall(r"xent (\S+) in (\S+)s", Path(run.source).read_text())
        steps = results.steps[results.steps.run_id == run.run_id]
        assert list(steps.iteration) == list(range(1, 21))
        assert list(steps.loss) == [float(loss) for loss, _ in printed]
        assert list(steps.step_ms) == pytest.approx([1000 * float(s) for _, s in printed])
    (check,) = json.loads(megasweep("check", "out", "--json").stdout)["checks"]
    assert (check["verdict"], check["method"]) == ("pass", "tight")
    assert api.load(results.runs.source[0]).runs.final_loss[0] == results.runs.final_loss[0]


def test_each_rank_gets_its_variables_and_a_failure_has_its_cause():
    write(Path("show.sh"), 'echo "I am $1 $RANK/$WORLD_SIZE at $MASTER_ADDR"\n')
    write(Path("fail.sh"), "echo 'ValueError: no such optimizer'; exit 3\n")
    commands = "workload.command='bash show.sh {rank}','bash fail.sh',no-such-program"
    megasweep("run", "workload=command", "hardware=cpu", "gpus=2", commands, "out=out", expect=1)
    runs = api.load("out").runs
    assert list(runs.status) == ["completed", "failed", "failed"]
    said = re.findall(r"I am (.+)", Path(runs.source[0]).read_text())
    assert sorted(said) == ["0 0/2 at 127.0.0.1", "1 1/2 at 127.0.0.1"]
    assert "no such optimizer" in runs.cause[1]
    assert "cannot start no-such-program" in runs.cause[2]


def test_the_page_on_adding_a_workload_holds_its_example_and_that_runs():
    page = (ROOT / "docs/workloads.md").read_text()
    files = [*ROOT.glob("examples/sorting/*.py"), *ROOT.glob("examples/sorting/workload/*")]
    assert [path.read_text() in page for path in files] == [True] * 3
    Path("examples").symlink_to(ROOT / "examples")
    command = re.search(r"^megasweep (run .+)$", page.replace("\\\n", ""), re.MULTILINE)[1]
    megasweep(*shlex.split(command), "hardware=cpu")
    results = api.load("sorted")
    assert list(results.runs.timed_steps) == [30, 30]
    assert ["nothing to sort" in point.reasons[0] for point in results.rejected] == [True] * 2
    assert "Verdict: pass (2 pass)" in megasweep("check", "sorted").stdout


def test_a_worker_in_a_session_of_its_own_ends_with_the_run():
    """torchrun starts its workers that way."""
    worker = "setsid bash -c 'echo $$ > pid; exec sleep 100' &"
    write(Path("start.sh"), worker + " until [ -s pid ]; do sleep 0.01; done")
    command = "workload.command='bash start.sh'"
    megasweep("run", "workload=command", "hardware=cpu", "gpus=1", command, "out=out")
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int(Path("pid").read_text())).status() == psutil.STATUS_ZOMBIE
