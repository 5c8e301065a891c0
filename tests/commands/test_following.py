"""Following and controlling a local sweep from another terminal."""

import subprocess

import pytest

from tests.helpers import MEGASWEEP, megasweep, statuses, wait_until

pytestmark = pytest.mark.training


def background(*arguments):
    return subprocess.Popen(
        [*MEGASWEEP, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_cancel_ends_the_chosen_runs_and_all_who_follow_them(tmp_path):
    sweep = ["hardware=cpu", "parity=false", "train.train_iters=5000,5001,3", "out=o"]
    with background("run", *sweep, "launcher.max_parallel=1") as run:
        try:
            wait_until((tmp_path / "o/sweep.json").exists)
            wait_until(lambda: (statuses("o")[0]["last_iteration"] or 0) > 2)
            running, queued, _ = statuses("o")
            assert (running["status"], queued["status"]) == ("running", "pending")
            assert running["seconds_left"] > 0
            logs = background("logs", "o", running["id"][:6], "-f")
            watch, wait = background("status", "o", "--watch"), background("wait", "o")
            megasweep("cancel", "o", queued["name"])
            assert megasweep("cancel", "o", running["id"]).stdout == "Cancelled 1 run.\n"
            outputs = [command.communicate(timeout=120)[0] for command in (run, logs, watch, wait)]
        finally:
            run.kill()
    assert [command.returncode for command in (run, logs, watch, wait)] == [1, 0, 0, 1]
    assert [run["status"] for run in statuses("o")] == ["cancelled", "cancelled", "completed"]
    assert outputs[1].endswith((tmp_path / running["log"]).read_text())
    assert outputs[2].endswith("1 completed, 2 cancelled\n")
    assert "Report: " in outputs[3]
    assert "has no log: it is cancelled" in megasweep("logs", "o", queued["id"], expect=2).stderr


def test_doctor_checks_this_machine_and_names_an_unknown_flag():
    found = megasweep("doctor", "hardware=cpu", "+megatron.args.no_such_flag=1", expect=1).stdout
    assert "FAILED  flags: Megatron does not know --no-such-flag\n" in found
    assert "summed ones to 2" in found
    assert found.count("FAILED") == 1
