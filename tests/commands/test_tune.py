"""A real search on this machine."""

import json
import signal
import subprocess

import pytest

from tests.helpers import MEGASWEEP, megasweep, statuses, wait_until

TUNE = ["tune", "hardware=cpu", "gpus=2", "train.train_iters=700", "out=o", "tune.steps=8"]
TUNE += ["tune.max_runs=3", "tune.repeats=2"]


@pytest.mark.training
def test_an_interrupted_search_carries_on_to_a_winner(tmp_path):
    out = tmp_path / "o"
    with subprocess.Popen([*MEGASWEEP, *TUNE], stderr=subprocess.PIPE) as first:
        wait_until(lambda: len(list(out.glob("runs/*/attempt-1/train.log"))) == 2)
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
    assert [run["status"] for run in statuses(out)] == ["completed", "cancelled"]

    result = json.loads(megasweep(*TUNE, "--json").stdout)
    runs = statuses(out)
    assert [(run["status"], run["attempts"]) for run in runs] == [
        ("completed", attempts) for attempts in (1, 2, 1)
    ]
    assert [run["repeat"] for run in result["runs"]] == [0, 0, 1]
    assert result["winner"]["step_ms"] == min(entrant["step_ms"] for entrant in result["ranking"])
    assert (result["parity"]["verdict"], result["parity"]["shared_start"]) == ("pass", True)
    assert (result["memory"]["source"], result["memory"]["headroom_gib"]) == ("predicted", None)
    assert result["cost"]["layouts"] > 50
    assert runs[0]["name"] in (out / "report.html").read_text()
    script = (out / "winner.sh").read_text()
    assert "--train-iters 700" in script
    assert f"--pipeline-model-parallel-size {result['winner']['pp']}" in script
