import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megasweep import load
from megasweep.cli import main
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.launch_values import ATTEMPT_DIR, RUN_DIR, RUN_ID, SWEEP_NAME
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.sweeps.store.saved_launcher import save_launcher
from tests.helpers import losses, write

NASTY = 'it\'s "$(touch hit)" `touch hit` $HOME\nEND_OF_FILE'
ONE_GPU = ["hardware=h100", "gpus=1"]
# Stands in for torchrun, srun, apptainer and scontrol, to note how the script calls them.
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
name = os.path.basename(sys.argv[0])
if name == "scontrol":
    sys.exit(print("n1\\nn2"))
with open(os.environ["CALLS"], "a") as calls:
    print(json.dumps({{"name": name, "argv": sys.argv[1:], "env": dict(os.environ)}}), file=calls)
"""


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Export a script and run it with the recorder. Returns the process and the calls."""
    for name in ("torchrun", "srun", "apptainer", "scontrol"):
        write(tmp_path / "bin" / name, RECORDER).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))

    def export_and_run(*arguments, **env):
        assert main(["export", *arguments, "-o", "run.sh"]) == 0
        calls = write(tmp_path / "calls", "")
        env = os.environ | {"CALLS": str(calls), "RUN_DIR": "my run"} | env
        result = subprocess.run(["./run.sh"], capture_output=True, text=True, env=env)
        return result, [json.loads(line) for line in calls.read_text().splitlines()]

    return export_and_run


@pytest.fixture
def checkout(tmp_path):
    write(tmp_path / "my lm/megatron/__init__.py", "")
    return write(tmp_path / "my lm/pretrain_gpt.py", "").parent


def after(argv, flag):
    return argv[argv.index(flag) + 1]


def planned_folder(*overrides):
    planned = plan([*overrides, "out=sweep"])
    folder = SweepFolder(planned.out)
    folder.root.mkdir()
    folder.add(planned.manifest)
    save_launcher(folder, planned.launcher)
    return planned


@pytest.mark.training
def test_a_script_reproduces_its_run_without_megasweep(layouts_sweep, tmp_path):
    out, name = layouts_sweep[0], "gpt_tiny_dp1_tp2_pp1_sp_fp32_local"
    write(tmp_path / "blocked/megasweep/__init__.py", "raise SystemExit('megasweep was imported')")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "blocked")}
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
    assert main(["export", str(out), name, "-o", "run.sh"]) == 0

    result = subprocess.run(["./run.sh"], capture_output=True, text=True, env=env, timeout=600)

    assert result.returncode == 0, result.stdout + result.stderr
    assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before
    expected = losses(load(out))[name].tolist()
    assert len(expected) == 20
    assert load(tmp_path / name / "train.log").steps["loss"].tolist() == expected


def test_a_checkout_on_a_gpu_is_plain_torchrun_and_text_stays_text(execute, checkout):
    quoted = "'" + NASTY.replace("'", "\\'") + "'"
    overrides = [*ONE_GPU, f"megatron.path={checkout}", "parity=false"]
    overrides += [f"+env.NOTE={quoted}", f"+megatron.args.wandb_exp_name={quoted}"]
    result, (call,) = execute(*overrides)

    assert result.returncode == 0
    (run,) = plan(overrides).runs
    assert call["argv"][-len(run.argv) - 1 :] == [f"{checkout}/pretrain_gpt.py", *run.argv]
    assert after(call["argv"], "--wandb-exp-name") == call["env"]["NOTE"] == NASTY
    assert not Path("hit").exists()
    assert "\n  --num-layers " in Path("run.sh").read_text()
    assert "import " not in Path("run.sh").read_text()


def test_a_secret_is_carried_by_name_only(execute):
    overrides = [*ONE_GPU, "parity=false", "+env.MY_TOKEN=opensesame"]
    result, calls = execute(*overrides)
    assert "opensesame" not in Path("run.sh").read_text()
    assert (result.returncode, calls) == (1, [])
    assert "MY_TOKEN: it is a secret" in result.stderr
    assert execute(*overrides, MY_TOKEN="other")[1][0]["env"]["MY_TOKEN"] == "other"


def test_a_missing_start_is_made_and_nothing_goes_into_the_sweep(execute, tmp_path):
    planned = planned_folder(*ONE_GPU, "+megatron.args.save_interval=5")
    shutil.copytree("sweep", "copy")
    _, (start, run) = execute("copy")

    made = after(start["argv"], "--save")
    assert after(start["argv"], "--lr") == "0.0"
    assert after(run["argv"], "--pretrained-checkpoint") == made
    assert Path(made).parent == Path(after(run["argv"], "--save")).parent == tmp_path / "my run"
    assert not [word for word in start["argv"] + run["argv"] if str(planned.out) in word]

    shared = SweepFolder(planned.out).start_checkpoint(planned.starts[0].id)
    write(shared / "latest_checkpointed_iteration.txt", "1")
    _, (run,) = execute("sweep")
    assert after(run["argv"], "--pretrained-checkpoint") == str(shared)


def test_sbatch_carries_the_site_that_a_folder_was_launched_with(execute, tmp_path):
    planned_folder(
        "hardware=h100",
        "gpus=16",
        "parallel=dp_only",
        "train.global_batch_size=32",
        "image=nvcr.io#nvidia/pytorch:25.04",
        "launcher=slurm",
        "launcher.gpus_per_node=8",
        "launcher.container=pyxis",
        "launcher.account=mine",
        "launcher.setup=['export FROM_SETUP=1']",
        "+launcher.sbatch.comment='a \"b\" #c'",
    )
    changes = ["launcher.partition=long", "+launcher.sbatch.mem=0"]
    _, (start, run) = execute("sweep", *changes, SLURM_JOB_ID="7", SLURM_JOB_NODELIST="n[1-2]")

    directives = {line[8:] for line in Path("run.sh").read_text().split("\n") if "#SBATCH" in line}
    site = {"--account=mine", "--partition=long", "--mem=0", r'--comment="a \"b\" #c"'}
    assert directives >= {"--nodes=2", "--gres=gpu:8", "--time=60", *site}
    assert {"--nodelist=n1", "--nnodes=1", "--nproc-per-node=1"} <= set(start["argv"])
    assert {"--nodelist=n1,n2", "--master-addr=n1", "--nproc-per-node=8"} <= set(run["argv"])
    assert "--container-image=nvcr.io#nvidia/pytorch:25.04" in run["argv"]
    assert "--container-writable" in run["argv"]
    (mounts,) = (word for word in run["argv"] if word.startswith("--container-mounts="))
    assert f"{tmp_path}/my run:{tmp_path}/my run," in mounts
    assert run["env"]["FROM_SETUP"] == "1"


def test_apptainer_sees_the_folders_that_the_run_needs(execute, tmp_path):
    image = ["image=docker://mine", "launcher.container=apptainer", "launcher.mounts=[/data]"]
    _, (_, run) = execute(*ONE_GPU, *image)
    argv = run["argv"]
    assert (run["name"], argv[:2]) == ("apptainer", ["exec", "--nv"])
    assert after(argv, "--mount") == "type=bind,src=/data,dst=/data"
    assert {value for flag, value in itertools.pairwise(argv) if flag == "--bind"} == {
        str(tmp_path / "my run"),
        after(argv, "--pretrained-checkpoint"),
        after(argv, "--wheel"),
    }
    assert argv.index("docker://mine") < argv.index("CUDA_DEVICE_MAX_CONNECTIONS=8")


def test_in_an_image_a_script_gets_what_a_launched_job_does(execute, checkout, tmp_path):
    image = ["image=docker://mine", "launcher.container=apptainer", f"megatron.path={checkout}"]
    own = ["+megatron.args.tensorboard_dir=boards", "parity=false", "out=mine"]
    _, (run,) = execute(*ONE_GPU, *image, *own, CC="/modules/gcc")
    argv, boards = run["argv"], tmp_path / "boards/mine/gpt_tiny_dp1_tp1_pp1_bf16_te"
    assert {"TRITON_LIBCUDA_PATH=/.singularity.d/libs", "PYTHONNOUSERSITE=1"} <= set(argv)
    assert any(
        word.startswith(f"TRITON_CACHE_DIR=/tmp/megasweep-triton-{os.getuid()}-") for word in argv
    )
    assert "CC" not in run["env"]
    assert f"type=bind,src={boards},dst={boards}" in argv
    assert boards.is_dir()
    assert after(argv, "--checkout") == str(checkout)  # through the fixes that an image may need


def test_a_failed_set_up_line_ends_the_script(execute):
    site = ["launcher=slurm", "launcher.gpus_per_node=8", "launcher.setup=['ls /no/such/file']"]
    result, calls = execute(*ONE_GPU, *site, SLURM_JOB_ID="7", SLURM_JOB_NODELIST="n1")
    assert (result.returncode, calls) == (1, [])
    assert "Set-up failed: ls /no/such/file" in result.stderr


def test_without_slurm_each_node_is_told_its_rank(execute):
    overrides = ["hardware=h100", "gpus=16", "parallel=dp_only", "train.global_batch_size=32"]
    assert "MASTER_ADDR" in execute(*overrides)[0].stderr
    _, (run,) = execute(*overrides, MASTER_ADDR="first", NODE_RANK="1")  # node 0 makes the start
    assert {"--nnodes=2", "--node-rank=1", "--master-addr=first"} <= set(run["argv"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hardware=cpu", "gpus=2"], "gpt_tiny_dp1_tp2_pp1_fp32_local"),
        (["hardware=cpu", "--run", "other"], "No run is called 'other'"),
        (["nowhere"], "is not a folder"),
        (["sweep", "gpus=2"], "gpus cannot change a folder's run"),
        (["sweep", "a", "b"], "Name one run"),
        (["sweep", "--format=torchrun"], "Pyxis needs srun"),
        (["sweep", "launcher=local"], "runs in an image"),
    ],
)
def test_bad_usage(arguments, message, capsys):
    planned_folder(*ONE_GPU, "image=x", "launcher=slurm", "launcher.container=pyxis")
    assert main(["export", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_a_script_names_its_own_folder_where_the_run_does(execute, checkout, tmp_path):
    marked = [
        f"+megatron.args.config_logger_dir='{RUN_DIR}/$a b'",
        f"+env.TAG='{SWEEP_NAME}:{RUN_ID}:{ATTEMPT_DIR}'",
    ]
    planned = planned_folder(*ONE_GPU, f"megatron.path={checkout}", "parity=false", *marked)
    _, [call] = execute("sweep")
    assert after(call["argv"], "--config-logger-dir") == f"{tmp_path}/my run/$a b"
    assert call["env"]["TAG"] == f"sweep:{planned.runs[0].id}:{tmp_path}/my run"
