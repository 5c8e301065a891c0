"""Hydra's flags and tab completion, which every command that takes overrides has."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from megasweep.cli import main
from tests.helpers import write


def shown(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "command", ["plan", "run", "tune", "doctor", "diagnose", "explain", "export"]
)
def test_cfg_shows_the_first_point_and_runs_nothing(command, capsys, tmp_path):
    text = shown(capsys, command, "train.lr=0.5,0.25", "--cfg", "job", "-p", "train")
    assert yaml.safe_load(text)["lr"] == 0.5
    assert list(tmp_path.iterdir()) == []


def test_resolve_shows_what_the_runs_read(capsys):
    reading = ["out=${model.name}", "+env.X=${parallel.tp} ${run.id}", r"+env.Y=\${text}"]
    config = yaml.safe_load(shown(capsys, "plan", *reading, "--cfg", "job", "--resolve"))
    assert config["out"] == "gpt_tiny"
    assert config["env"]["X"] == "<<parallel.tp>> <<MEGASWEEP_RUN_ID>>"
    assert "${text}" in config["env"]["Y"]


def test_resolve_shows_a_config_that_is_not_valid(capsys):
    arguments = ["gpus=0", "out=o${gpus}", "--cfg", "job", "--resolve", "-p", "out"]
    assert shown(capsys, "plan", *arguments) == "o0\n"


def test_info_shows_the_defaults(capsys):
    assert "model/gpt_126m" in shown(capsys, "plan", "model=gpt_126m", "--info", "defaults")


@pytest.mark.parametrize(("flag", "lr"), [("--config-path", 0.5), ("--config-dir", 1e-3)])
def test_only_config_path_starts_from_the_users_config(flag, lr, capsys):
    write(Path("mine/config.yaml"), "defaults: [config, _self_]\ntrain: {lr: 0.5}")
    write(Path("mine/dtype/half.yaml"), "# @package _global_\ndtype: fp16")
    text = shown(capsys, "plan", flag, "mine", "hardware=h100", "dtype=half", "--json")
    (run,) = json.loads(text)["runs"]
    assert (run["settings"]["train.lr"], run["dtype"]) == (lr, "fp16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --config-path nowhere", "is not a folder"),
        ("plan --cfg job --json", "do not go with --json"),
        ("plan --resolve", "go with --cfg job"),
        ("plan --cfg job -p nothing", "--package nothing"),
        ("plan --cfg job --resolve out=${hydra:job.num}", "${run.id}"),
        ("run --experimental-rerun x.pickle", "Repeat the command"),
        ("-sc install=tcsh", "bash, fish, zsh"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pl", ["plan"]),
        ("plan model=gpt_1", ["model=gpt_126m"]),
        ("run gpus=1,2 fp8=none,hy", ["fp8=none,hybrid"]),
        ("tune train.lr_decay_s", ["train.lr_decay_style="]),
        ("plan --config-dir conf model=mi", ["model=mine", "model=mixtral_8x7b"]),
        ("plan workload=command workload.she", ["workload.shell="]),
        ("plan +env.MY_TOKEN=hunter2hunter2 env.MY_TOKEN=", []),
        ("plan model=nothing tra", []),
        ("status mod", []),
    ],
)
def test_completion(line, expected, capsys, monkeypatch):
    write(Path("conf/model/mine.yaml"), "num_layers: 1")
    monkeypatch.setenv("COMP_LINE", f"megasweep {line}")
    assert shown(capsys, "-sc", "query=bash").split() == expected


@pytest.mark.slow
def test_completion_works_in_bash():
    script = """
        eval "$(megasweep -sc install=bash)"
        COMP_LINE='megasweep plan dty' COMP_POINT=18 COMP_WORDS=(megasweep plan dty) COMP_CWORD=2
        $(complete -p megasweep | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True) == "dtype=\n"
