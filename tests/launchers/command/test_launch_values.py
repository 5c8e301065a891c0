import json
import sys
from pathlib import Path

import pytest

from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.launch_values import ATTEMPT_DIR, RUN_DIR, RUN_ID, RUN_NAME, SWEEP_NAME
from megasweep.sweeps.store.folder import SweepFolder
from tests.helpers import megasweep, write

MARKED = [
    f"+megatron.args.config_logger_dir='{RUN_DIR}/configs'",
    f"+megatron.args.save='scratch/{RUN_ID}'",
    f"+env.TAG='{SWEEP_NAME}:{RUN_NAME}'",
]


def test_each_run_gets_its_own_values_and_they_enter_no_id(tmp_path):
    image = ["image=docker://a", "launcher.container=apptainer"]
    here, there = (plan(["hardware=cpu", "gpus=2", *image, *MARKED, f"out={o}"]) for o in "ab")
    assert len(here.runs) > 1
    assert [run.id for run in here.runs] == [run.id for run in there.runs]
    trainer = TrainerCommand(SweepFolder(here.out), here.launcher, None)
    for run in here.runs:
        command, saved = trainer.command(run), tmp_path / "scratch" / run.id
        assert {f"{tmp_path}/a/runs/{run.id}/configs", f"TAG=a:{run.name}"} <= set(command)
        assert {str(saved), f"type=bind,src={saved},dst={saved}"} <= set(command)
        assert "<<" not in "".join(command)


@pytest.mark.slow
def test_a_rank_is_given_the_folder_of_its_attempt(tmp_path):
    note = "import json, os, sys; json.dump([sys.argv[1], os.environ['A']], open('seen', 'w'))"
    command = f"workload.command=[{sys.executable},{write(Path('note.py'), note)},'{RUN_DIR}']"
    given = [command, f"+env.A='{ATTEMPT_DIR}/a'", "out='a \"b\"'"]
    megasweep("run", "workload=command", "hardware=cpu", "gpus=1", *given)
    [home] = (tmp_path / 'a "b"/runs').iterdir()
    assert json.loads(Path("seen").read_text()) == [str(home), f"{home}/attempt-1/a"]
