"""Each of Hydra's own settings is obeyed, or refused with the settings to use."""

import shlex
from pathlib import Path

import pytest
from hydra.conf import HydraConf
from omegaconf import OmegaConf

from megasweep import UsageError
from megasweep.cli import main
from megasweep.sweeps.config import trees
from megasweep.sweeps.planning.plan import plan
from tests.helpers import write

SUBMITIT = """\
defaults:
  - override /hydra/launcher: submitit_slurm
hydra:
  launcher:
    partition: gpu
    timeout_min: 90
    mem_gb: 4
    array_parallelism: 3
    setup: [module load cuda]
    additional_parameters: {exclusive: true}
"""


def planned(*overrides, **files):
    """`sweep__mine` is the file sweep/mine.yaml."""
    for name, text in files.items():
        write(Path("conf", f"{name.replace('__', '/')}.yaml"), text)
    name = "top" if "top" in files else "config"
    return plan(
        ["hardware=cpu", *overrides], config_dir=(files and "conf") or None, config_name=name
    )


def refusal(*overrides, **files):
    with pytest.raises(UsageError) as error:
        planned(*overrides, **files)
    return str(error.value)


@pytest.mark.parametrize(
    "command", ["run", "plan", "tune", "doctor", "diagnose", "explain", "export"]
)
def test_no_command_runs_here_what_was_meant_for_slurm(command, capsys, tmp_path):
    assert (
        main([command, "-m", "hydra/launcher=submitit_slurm", "hydra.launcher.partition=gpu"]) == 2
    )
    assert "Use: launcher=slurm launcher.partition=gpu\n" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("shown", ["--cfg job", "--cfg hydra", "--info defaults"])
@pytest.mark.parametrize("given", ["hydra/launcher=submitit_slurm", "sweep=mine"])
def test_showing_a_config_that_was_meant_for_submitit_gives_the_same_advice(shown, given, capsys):
    write(Path("conf/sweep/mine.yaml"), SUBMITIT)
    assert main(["plan", "--config-dir", "conf", *shown.split(), given]) == 2
    assert "Use: launcher=slurm" in capsys.readouterr().err


def test_the_settings_that_are_advised_for_a_file_of_submitits_work():
    advice = refusal("sweep=mine", sweep__mine=SUBMITIT).splitlines()[0].partition("Use: ")[2]
    launcher = planned(*shlex.split(advice)).launcher
    assert (launcher.name, launcher.partition, launcher.timeout_min) == ("slurm", "gpu", 90)
    assert (launcher.max_parallel, launcher.setup) == (3, ("module load cuda",))
    assert launcher.sbatch == {"mem": "4G", "exclusive": True}


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("hydra/launcher=joblib", "Use: launcher=local"),
        ("+hydra.launcher.n_jobs=3", "launcher=local launcher.max_parallel=3"),
        ("hydra/sweeper=optuna", "`megasweep tune`"),
        ("+hydra.sweeper.max_batch_size=2", "launcher.max_parallel"),
        ("hydra.sweep.subdir=${hydra.job.num}", "${run.dir}"),
        ("hydra.job.chdir=true", "${run.dir}"),
        ("hydra.output_subdir=meta", "sweep.json"),
        ("+hydra.callbacks.mine._target_=a.B", "megasweep.run()"),
        ("hydra.verbose=true", "megasweep logs"),
        ("hydra/job_logging=stdout", "megasweep logs"),
        ("hydra.job.name=mine", "out=DIR"),
        ("hydra.job.num=3", "Hydra fills it in"),
        ("hydra.swep.dir=there", "sweep.dir"),
        ("+hydra.sweeper.params={hydra.sweep.dir:a}", "cannot be swept"),
    ],
)
def test_a_setting_without_effect_is_refused(override, advice):
    assert advice in refusal(override)


def test_every_key_of_hydras_schema_is_refused_or_known_to_be_obeyed():
    schema = trees.flat(trees.plain(OmegaConf.structured(HydraConf)), "hydra.")
    accepted = set()
    for key in (key for key in schema if "help" not in key):
        try:
            planned(f"{key}={'[]' if isinstance(schema[key], list) else 'MULTIRUN'}")
        except UsageError:
            continue
        accepted.add(key.removeprefix("hydra.").partition(".override_dirname.")[0])
    assert accepted == {"mode", "searchpath", "run.dir", "sweep.dir", "job.env_copy", "job.config"}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("hydra: {launcher: {partition: gpu}}", "launcher=slurm launcher.partition=gpu"),
        ("defaults: [{override /hydra/sweeper: optuna}]", "`megasweep tune`"),
        ("hydra: {callbacks: {mine: {_target_: a.B}}}", "megasweep.run()"),
        ("hydra: {job: {chdir: true}}", "${run.dir}"),
        ("out: a\nhydra: {sweep: {dir: b}}", "Give only out"),
    ],
)
def test_so_is_one_in_a_file(text, advice):
    assert advice in refusal("sweep=mine", sweep__mine=text)


def test_the_files_of_swept_options_count_too():
    header = "# @package _global_\n"
    files = {"site__a": f"{header}repeats: 1", "site__b": f"{header}hydra: {{verbose: true}}"}
    assert "hydra.verbose" in refusal("+site=a,b", **files)
    files["site__b"] = f"{header}hydra: {{sweeper: {{params: {{train.seed: '1,2'}}}}}}"
    assert "Move the files to sweep/" in refusal("+site=a,b", **files)
    assert len(planned("+site=b", **files).runs) == 2


def test_settings_that_ask_for_nothing_new_change_nothing():
    same = ["hydra.mode=MULTIRUN", "hydra.job.chdir=false", "hydra.output_subdir=null"]
    same += ["hydra/launcher=basic", "hydra/sweeper=megasweep", "hydra/job_logging=disabled"]
    assert planned("gpus=1,2", *same).out == planned("gpus=1,2").out
    assert planned("hydra.mode=RUN").out == planned().out
    assert "does not sweep" in refusal("gpus=1,2", "hydra.mode=RUN")


@pytest.mark.parametrize(
    ("overrides", "text", "folder"),
    [
        (["hydra.sweep.dir=there"], "", "there"),
        (["hydra.run.dir=my runs/a,b"], "", "my runs/a,b"),
        (["hydra.sweep.dir=1.10"], "", "1.10"),
        (["hydra.sweep.dir=typed"], "out: file", "typed"),
        (["out=typed"], "hydra: {sweep: {dir: file}}", "typed"),
        ([], "hydra: {run: {dir: one}, sweep: {dir: 'many/${model.name}'}}", "many/gpt_tiny"),
        ([], "hydra: {run: {dir: one}, sweep: {dir: '${hydra.run.dir}/s'}}", "one/s"),
        ([], "out: a\nhydra: {sweep: {dir: '${out}'}}", "a"),
        ([], "out: ${hydra:sweep.dir}/x\nhydra: {sweep: {dir: '${dtype}'}}", "fp32/x"),
        ([], "hydra: {job: {name: mine}, sweep: {dir: '${hydra.job.name}'}}", "mine"),
    ],
)
def test_hydras_folder_is_the_sweep_folder(overrides, text, folder, tmp_path):
    files = {"sweep__mine": text} if text else {}
    assert planned(*overrides, *["sweep=mine"] * bool(text), **files).out == tmp_path / folder


def test_a_hydra_group_of_the_users_own_is_read(tmp_path):
    files = {"top": "defaults: [config, {hydra: mine}, _self_]", "hydra__mine": "run: {dir: logs}"}
    assert planned(**files).out == tmp_path / "logs"


def test_two_folders_are_refused():
    assert "Give only out" in refusal("hydra.sweep.dir=a", "out=b")
    assert "Give one" in refusal("hydra.sweep.dir=a", "hydra.run.dir=b")


def test_the_demo_takes_hydras_folder(capsys):
    assert main(["demo", "hydra.sweep.dir=${nowhere}"]) == 2
    assert "'nowhere' not found" in capsys.readouterr().err


def test_env_set_is_env():
    text = "hydra: {job: {env_set: {A: 12.10, B: file}}}"
    typed = ["+hydra.job.env_set.B=1.50", "+hydra.job.env_set.MY_TOKEN=hunter2hunter2"]
    found = planned("sweep=mine", *typed, sweep__mine=text)
    assert (found.runs[0].env["A"], found.runs[0].env["B"]) == ("12.10", "1.50")
    assert found.secrets == {"MY_TOKEN": "hunter2hunter2"}


def test_searchpath_adds_a_folder(tmp_path):
    write(tmp_path / "more/train/mine.yaml", "lr: 0.25")
    (run,) = planned(f"hydra.searchpath=['file://{tmp_path}/more']", "train=mine").runs
    assert run.flag("--lr") == "0.25"
