"""Paths in megatron.args mean the same wherever a run starts."""

import pytest

from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.path_flags import use_of, with_absolute_paths
from megasweep.sweeps.spec.releases import table
from tests.helpers import megasweep, statuses

EXIT = "--exit-on-missing-checkpoint"


def planned(*overrides, **flags):
    given = (f"+megatron.args.{flag}={value}" for flag, value in flags.items())
    return plan(["hardware=cpu", *overrides, *given])


def test_every_flag_that_is_named_like_a_path_is_taken_for_one():
    flags = [flag for release in table().values() for flag in release.values()]
    named = [f for f in flags if f.name.endswith(("path", "dir", "file", "load", "save"))]
    assert {flag.kind for flag in named if use_of(flag.name)} == {"str"}
    assert {flag.name for flag in named if not (flag.is_switch or use_of(flag.name))} == set()


def test_relative_paths_start_in_the_users_folder(tmp_path):
    sweep = planned(vocab_file="v.json", tensorboard_dir="../boards", wandb_project="mine")
    (run,), (start,) = sweep.runs, sweep.starts
    assert run.flag("--vocab-file") == start.flag("--vocab-file") == str(tmp_path / "v.json")
    assert run.flag("--tensorboard-dir").startswith(f"{tmp_path.parent}/boards/")
    assert run.flag("--wandb-project") == "mine"


def test_weights_addresses_and_names_on_the_hub_are_no_paths(tmp_path):
    flags = {
        "tokenizer_type": "HuggingFaceTokenizer",
        "tokenizer_model": "org/model",
        "load": "msc://bucket/weights",
        "a_forks_path": "fast",
        "train_data_path": [0.7, "web", "3e-1", "s3://bucket/code"],
    }
    blend = [0.7, str(tmp_path / "web"), "3e-1", "s3://bucket/code"]
    assert with_absolute_paths(flags) == flags | {"train_data_path": blend}
    (tmp_path / "org/model").mkdir(parents=True)
    assert with_absolute_paths(flags)["tokenizer_model"] == str(tmp_path / "org/model")


def test_an_id_holds_the_path_as_typed_except_in_an_image(tmp_path, monkeypatch):
    image = ["image=docker://mine", "launcher.container=apptainer"]
    here = [planned(*overrides, load="weights").runs[0].id for overrides in ([], image)]
    monkeypatch.chdir(tmp_path.parent)
    there = [planned(*overrides, load="weights").runs[0].id for overrides in ([], image)]
    assert here[0] == there[0] == "83df237c5228"  # as the first release made it
    assert here[1] != there[1]


@pytest.mark.parametrize(
    ("flags", "must_exist"),
    [
        ({"load": "a"}, True),
        ({"load": "/a/b", "save": "/a//b/"}, False),
        ({"load": "a", "save_interval": 5}, True),
        ({"load": "a", "save": "b", "save_interval": 5}, True),
        ({"load": "a", "save": "./a/", "save_interval": 5}, False),
        ({"save_interval": 5}, False),
        ({"load": "a", "exit_on_missing_checkpoint": "false"}, False),
    ],
)
def test_a_checkpoint_has_to_exist_unless_the_run_resumes_from_its_own(flags, must_exist):
    (run,) = planned(**flags).runs
    assert "--load" in run.argv
    assert run.argv.count(EXIT) == must_exist


@pytest.mark.training
def test_a_missing_checkpoint_is_a_failure_and_not_a_run_from_random_weights():
    sweep = ["hardware=cpu", "validate=false", "+megatron.args.load=nowhere", "out=o"]
    megasweep("run", *sweep, expect=1)
    (run,) = statuses("o")
    assert (run["status"], run["last_iteration"]) == ("failed", None)
    assert "checkpoint" in run["cause"]


def test_a_missing_checkpoint_cannot_fall_back_on_the_shared_start():
    assert planned("parity=true", load="a").runs[0].flag("--pretrained-checkpoint") is None
    assert planned("parity=true", load="a", save="a").runs[0].flag("--pretrained-checkpoint")


def test_only_megatron_has_to_name_its_hardware_on_slurm():
    assert plan(["workload=command", "workload.command=ls", "launcher=slurm"]).runs
