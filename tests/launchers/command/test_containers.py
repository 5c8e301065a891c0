import json
from pathlib import Path

import pytest

from megasweep import UsageError
from megasweep.launchers.command.containers import make_output_folders, pull_warning
from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.launchers.command.wheel import cache_folder
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.datasets import write_dataset
from megasweep.sweeps.store.folder import SweepFolder
from tests.helpers import write

PYXIS = ["launcher=slurm", "hardware=h100", "launcher.container=pyxis", "out=/sweep"]
APPTAINER = ["hardware=h100", "launcher.container=apptainer", "image=docker://mine", "out=/sweep"]


def launched(*overrides):
    """A sweep's first run, and what starts it."""
    planned = plan(overrides)
    return planned.runs[0], TrainerCommand(SweepFolder(planned.out), planned.launcher, None)


def mounted(*overrides):
    """What Pyxis is to mount, without the sweep folder and the cache."""
    run, trainer = launched(*PYXIS, "image=x", *overrides)
    mounts = trainer.srun_options(run)[1].partition("=")[2].split(",")
    return {Path(mount.split(":")[0]) for mount in mounts} - {Path("/sweep"), cache_folder()}


def test_pyxis_gets_the_image_and_every_folder_that_the_run_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGASWEEP_CACHE", "/cache")
    write_dataset(tmp_path / "web", [[1]], 10)
    planned = plan(
        [
            *PYXIS,
            "image=host#repo/pytorch:1.10,host#repo/pytorch:2",
            "data.path=web",
            "launcher.mounts=/scratch,/a:/b:ro",
            "megatron.path=/opt/in-the-image",
        ]
    )
    trainer = TrainerCommand(SweepFolder(planned.out), planned.launcher, None)
    assert len({run.id for run in planned.runs}) == 2
    assert trainer.srun_options(planned.runs[0]) == [
        "--container-image=host#repo/pytorch:1.10",
        f"--container-mounts=/scratch:/scratch,/a:/b:ro,/sweep:/sweep,/cache:/cache,{tmp_path}:{tmp_path}",
        "--container-workdir=/sweep",
        "--container-writable",
    ]
    command = " ".join(trainer.command(planned.runs[0]))
    assert "CUDA_DEVICE_MAX_CONNECTIONS=8 python3 /sweep/code/" in command
    assert "--checkout /opt/in-the-image" in command


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["image=a"], "needs launcher.container"),
        (["image=a", "launcher.container=pyxis"], "need launcher=slurm"),
        (["image=a.sif", "launcher.container=apptainer"], "a.sif does not exist"),
        (["launcher=slurm"], "launcher=slurm needs hardware="),
        (["launcher.supervisor_python=python3"], "needs launcher=slurm"),
    ],
)
def test_bad_container_settings(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(overrides)


def test_triton_finds_the_driver_and_has_a_cache_on_the_node(monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "/home/me/triton")
    run, trainer = launched(*APPTAINER)
    command = trainer.command(run)
    inside = command[command.index("docker://mine") :]
    assert {"TRITON_LIBCUDA_PATH=/.singularity.d/libs", "PYTHONNOUSERSITE=1"} <= set(inside)
    assert any(word.startswith("TRITON_CACHE_DIR=/tmp/") for word in inside)
    assert not [name for name in run.env if name.startswith(("TRITON", "PYTHON"))]  # nor in its id

    run, trainer = launched(*PYXIS, "image=x")
    assert "TRITON_LIBCUDA_PATH" not in trainer.env(run)
    assert trainer.env(run)["TRITON_CACHE_DIR"].startswith("/tmp/")


def test_the_users_own_variables_and_options_win(monkeypatch):
    run, trainer = launched(*APPTAINER, "+env.TRITON_LIBCUDA_PATH=/driver", "+env.CC=clang")
    assert {"TRITON_LIBCUDA_PATH=/driver", "CC=clang"} <= set(trainer.command(run))
    own = ["launcher.setup='export TRITON_CACHE_DIR=/raid'", "launcher.srun='--container-readonly'"]
    run, trainer = launched(*PYXIS, "image=x", *own)
    assert "TRITON_CACHE_DIR" not in trainer.env(run)
    assert "--container-writable" not in trainer.srun_options(run)

    run, trainer = launched(*PYXIS)
    assert trainer.env(run)["TRITON_CACHE_DIR"].startswith("/tmp/")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/raid")  # without an image, this one can be reached
    assert "TRITON_CACHE_DIR" not in trainer.env(run)


def test_paths_in_megatrons_flags_are_mounted(tmp_path):
    for file in ("weights/latest", "vocab.json", "blobs/1a2b", "web/a.idx", "code/b.idx"):
        write(tmp_path / file, "")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/tokenizer.json").symlink_to("../blobs/1a2b")
    blends = {"train": f"1 {tmp_path}/web/a", "valid": [f"{tmp_path}/code/b"], "test": None}
    write(tmp_path / "splits.json", json.dumps(blends))
    flags = {
        "load": "weights",
        "vocab_file": "vocab.json",
        "tokenizer_model": "snapshot",
        "per_split_data_args_path": "splits.json",
        "config_logger_dir": "new/boards",
        "memory_snapshot_path": "dumps/memory.pickle",
        "merge_file": "/opt/only-in-the-image/merges.txt",
        "wandb_save_dir": "/inside/wandb",
    }
    overrides = [f"+megatron.args.{flag}={path}" for flag, path in flags.items()]
    found = mounted(*overrides, "launcher.mounts=[/lustre:/inside]") - {Path("/lustre")}
    assert {str(path.relative_to(tmp_path)) for path in found} == {
        *("weights", "vocab.json", "snapshot", "blobs/1a2b", "splits.json", "web", "code"),
        *("new/boards", "dumps"),
    }


def test_an_output_folder_that_cannot_be_made_is_refused(tmp_path):
    write(tmp_path / "file", "")
    run, trainer = launched(*APPTAINER, "+megatron.args.config_logger_dir=file/boards")
    with pytest.raises(UsageError, match=r"Cannot make .*/file/boards"):
        make_output_folders([run], trainer.launcher, [])


@pytest.mark.parametrize(
    ("settings", "image", "advice"),
    [
        (PYXIS, "a.io#b/torch:1", "`enroot import -o torch-1.sqsh docker://a.io#b/torch:1` once"),
        (PYXIS, "a.io/b/torch:1", "its own spelling is a.io#b/torch:1."),
        (PYXIS, "b/torch:1", "docker://b/torch:1` once, and use image=torch-1.sqsh."),
        (APPTAINER, "docker://a.io/torch", "`apptainer pull torch.sif docker://a.io/torch`"),
    ],
)
def test_an_image_in_a_registry_comes_with_the_command_that_fetches_it(settings, image, advice):
    launcher = plan(settings).launcher
    assert advice in pull_warning(image, launcher)
    assert pull_warning("/images/torch.sqsh", launcher) is None
