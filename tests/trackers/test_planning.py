import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

from megasweep.launchers.command.tracking import destinations
from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import plan, plan_settings
from megasweep.sweeps.planning.rehearsal import rehearsal_of
from megasweep.sweeps.planning.short_runs import shortened
from megasweep.sweeps.store.folder import SweepFolder

ALL = "trackers=[tensorboard,wandb,mlflow]"
OWN_WANDB = ["+megatron.args.wandb_project=p", "+megatron.args.wandb_exp_name=e"]


@pytest.fixture(autouse=True)
def no_tracker_variables(monkeypatch):
    for name in ("WANDB_MODE", "WANDB_PROJECT", "WANDB_RUN_GROUP", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)


def planned(*overrides):
    return plan(["hardware=cpu", "train.lr=1e-3,2e-3", *overrides, "out=rates"])


def launched(*overrides):
    sweep = planned(*overrides)
    return list(map(SweepFolder(sweep.out).as_launched, sweep.runs))


def announced(*overrides):
    return "\n".join(destinations(launched(*overrides)[0], Path("/out")))


def test_trackers_change_no_id_no_name_and_no_start():
    plain, tracked = planned(), planned(ALL, "tracking.project=mine")
    assert [(r.id, r.name, r.settings, r.env) for r in tracked.runs] == [
        (r.id, r.name, r.settings, r.env) for r in plain.runs
    ]
    assert tracked.starts == plain.starts != []


def test_megatrons_own_flags_give_each_run_its_folder_and_its_name(tmp_path):
    flags = ["+megatron.args.tensorboard_dir=boards", "+megatron.args.wandb_project=mine"]
    for run in launched(*flags):
        assert run.flag("--tensorboard-dir") == f"{tmp_path}/boards/rates/{run.name}"
        assert (run.flag("--wandb-project"), run.flag("--wandb-exp-name")) == ("mine", run.name)
        assert run.argv.count("--tensorboard-dir") == run.argv.count("--wandb-project") == 1
    assert not any("--wandb-project" in job.argv or job.tracking for job in planned(*flags).starts)


def test_a_folder_that_names_its_run_is_left_as_it_is():
    for run in launched("+megatron.args.tensorboard_dir='/b/<<MEGASWEEP_RUN_ID>>'"):
        assert run.flag("--tensorboard-dir") == f"/b/{run.id}"


@pytest.mark.parametrize(
    ("overrides", "variables", "said"),
    [
        ([ALL], {}, "W&B is offline"),
        (OWN_WANDB[:1], {}, "W&B is offline"),
        (OWN_WANDB, {}, "W&B is online"),
        ([ALL, *OWN_WANDB], {}, "W&B is offline"),
        ([ALL, "tracking.wandb_mode=online"], {"WANDB_MODE": "offline"}, "W&B is online"),
        ([ALL], {"WANDB_MODE": "online", "WANDB_PROJECT": "ours"}, "online, with the project ours"),
        ([ALL], {}, "MLflow logs to file:///out/mlruns"),
        ([ALL, "tracking.mlflow_uri=sqlite:///m.db"], {}, "MLflow logs to sqlite:////"),
        (
            [ALL],
            {"MLFLOW_TRACKING_URI": "http://me:pa@ss@localhost:1?t=x"},
            "to http://localhost:1",
        ),
    ],
)
def test_curves_stay_here_unless_the_user_chose_otherwise(overrides, variables, said, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert said in announced(*overrides)
    assert "t=x" not in announced(*overrides)


def test_short_runs_and_rehearsals_are_never_tracked():
    given = [ALL, *OWN_WANDB, "+megatron.args.tensorboard_dir=boards"]
    real = plan(["hardware=h100", "rehearse=true", *given])
    [(settings, _)] = real.points.values()
    runs = [*rehearsal_of(real).plan.runs, *plan_settings([shortened(settings, 4)]).runs]
    assert [(run.tracking, run.flag("--tensorboard-dir")) for run in runs] == [(None, None)] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trackers=[wanb]"], "should be 'tensorboard', 'wandb' or 'mlflow'"),
        (["trackers=wandb,mlflow"], r"one list, as in trackers=\[wandb,mlflow\]"),
        ([ALL, "tracking.project=a,b"], "tracking cannot vary"),
        ([ALL, "tracking.project=team/a"], "a project's name has none of"),
        ([ALL, "tracking.mlflow_uri=http://me:opensesame@localhost"], "holds a secret"),
        (["workload=t5_encoder", "model=t5_small", ALL], "does not apply to workload=t5_encoder"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(["hardware=cpu", *overrides]).require_runs()


def test_a_setting_that_no_tracker_reads_gets_a_warning():
    [warning] = planned("trackers=[mlflow]", "tracking.wandb_mode=online").warnings
    assert "tracking.wandb_mode does nothing without trackers=[wandb]" in warning


def test_a_missing_library_is_named_before_the_launch(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "wandb" else find(n))
    sweep = planned("trackers=[wandb]")
    with pytest.raises(UsageError, match=r"needs wandb.*pip install \"\.\[wandb\]\""):
        TrainerCommand.prepare(SweepFolder(sweep.out), sweep.launcher, sweep.runs, print)


def test_another_python_without_the_library_says_so():
    options = ["--tracking", json.dumps({"names": ["mlflow"]})]
    bare = [sys.executable, "-S", "-m", "ranks.pretrain", *options]
    package = Path(importlib.util.find_spec("megasweep").origin).parent
    result = subprocess.run(bare, cwd=package, capture_output=True, text=True)
    assert "tracking needs mlflow, which the ranks' Python" in result.stderr.splitlines()[-1]
