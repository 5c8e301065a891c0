"""What a GPU's profile takes, short of running it: plans, scripts, and the report of its traces."""

import re
import subprocess
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest

from megasweep import UsageError
from megasweep.analysis.traces import profiles
from megasweep.cli import main
from megasweep.launchers.command.nsys import check_nsys, under_nsys
from megasweep.launchers.command.trainer_command import TrainerCommand
from megasweep.sweeps.megatron.profiler_flags import TOOL_SETTING
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.planning.profile_run import plan_profile
from megasweep.sweeps.store.folder import SweepFolder
from tests.analysis.sweeps import sweep
from tests.profiling.kineto import ALL_REDUCE, GEMM, SEND_RECV, kernel, step, write_trace

ARGS = "+megatron.args."
NSYS, MEMORY = f"{ARGS}profile=true", f"{ARGS}record_memory_history=true"
TORCH = [NSYS, f"{ARGS}use_pytorch_profiler=true"]
ON_SLURM = ["launcher=slurm", "launcher.dry_run=true"]
STEP = step(10, 0, 100), kernel(GEMM, 0, 50), kernel(ALL_REDUCE, 40, 60), kernel(SEND_RECV, 60, 90)


def traced(*overrides):
    """A sweep's only run, and the folder for its traces."""
    (run,) = sweep(Path("out #1"), *TORCH, *overrides).planned.values()
    return run, Path("out #1/runs", run.id, "attempt-1/torch_profile")


def table():
    assert main(["report", "out #1", "--table", "profiles", "-o", "parts.csv"]) == 0
    return pd.read_csv("parts.csv")


def page(path="out #1/report.html"):
    assert main(["report", "out #1", "-o", path]) == 0
    return Path(path).read_text()


@pytest.mark.slow
def test_the_report_has_the_parts_beside_the_prediction_and_links_the_traces():
    run, traces = traced("gpus=4", "parallel.tp=2", "parallel.pp=2")
    old_name = write_trace(traces / "node_71.17000.pt.trace.json", *STEP, rank=2)
    rows = table().set_index("kind")
    columns = ["step_ms", "compute_ms", "communication_ms", "bubble_ms", "rest_ms"]
    assert list(rows.loc["traced", [*columns, "rank", "stage"]]) == [100, 50, 10, 30, 10, 2, 1]
    whole, *predicted, rest = rows.loc["predicted", columns]
    assert whole == pytest.approx(1000 * run.pred_step_time_s) == sum(predicted)
    assert min(predicted) > 0
    assert pd.isna(rest)
    text = page("elsewhere/report.html")
    assert "on the GPU" in text
    assert "<td>30.0 (30%)</td>" in text
    (link,) = set(re.findall(r'href="([^"#]+\.json)"', text))
    assert Path("elsewhere", unquote(link)).samefile(old_name)


@pytest.mark.slow
def test_few_traces_are_read_and_each_only_once(monkeypatch):
    _, traces = traced("gpus=16", "parallel.tp=1", "parallel.pp=8", "model.num_layers=8")
    for rank in range(16):
        write_trace(traces / f"rank-{rank}.json.gz", *STEP)
    reads, read = [], profiles.read_timeline
    monkeypatch.setattr(profiles, "read_timeline", lambda *a, **k: reads.append(a) or read(*a, **k))
    assert list(table().stage.dropna()) == list(table().stage.dropna()) == [0, 2, 4, 7]
    assert len(reads) == 4
    write_trace(traces / "rank-0.json.gz", step(10, 0, 70), kernel(GEMM, 0, 50))
    assert (table().step_ms[0], len(reads)) == (70, 5)


@pytest.mark.slow
def test_a_trace_that_gives_no_parts_says_why():
    _, traces = traced("gpus=4", "parallel.tp=4", "parallel.pp=1")
    whole = write_trace(traces / "rank-0.json.gz", *STEP).read_bytes()
    (traces / "rank-0.json.gz").write_bytes(whole[:-40])
    write_trace(traces / "rank-1.json.gz", step(10, 0, 100))
    write_trace(traces / "rank-2.json.gz", kernel(GEMM, 0, 50))
    (traces / "node_1.2.pt.trace.json").write_text("[1, 2")
    assert re.findall(r"gives no parts: it ([\w ]+)", page()) == [
        *("is cut short or damaged", "holds no kernel"),
        *("holds no whole step", "is cut short or damaged"),
    ]


@pytest.mark.slow
def test_the_winner_goes_to_slurm_under_nsys(capsys):
    image = "megatron.path=/opt/m image=ngc launcher=slurm launcher.container=pyxis"
    sweep(Path("out"), "gpus=4", "parallel.tp=1,2", "parallel.pp=2", *image.split())
    before = sorted(Path("out/runs").rglob("*"))
    assert main(["profile", "out", "--tool", "nsys", *ON_SLURM, "launcher.container=pyxis"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Profiling \w+_tp1_pp2\w+, the winner, with nsys", printed)
    assert re.search(r"--container-image=ngc .* exec nsys profile .* python3 ", printed)
    assert "--profile --profile-step-start 5 --profile-step-end 8 --profile-ranks 0 2" in printed
    assert sorted(Path("out/runs").rglob("*")) == before


def in_a_job(run, path):
    command = under_nsys(run, ["/bin/echo", "trained"])
    return subprocess.run(
        command, executable="/bin/sh", env={"PATH": path}, capture_output=True, text=True
    )


def test_without_nsys_a_sweep_warns_and_trains(tmp_path):
    planned, said = plan(["hardware=h100", NSYS, f"env.PATH={tmp_path}"]), []
    check_nsys(planned.runs, said.append)
    assert "nsys is not on the PATH" in said[0]
    trainer = TrainerCommand(SweepFolder(planned.out), planned.launcher, None)
    assert "nsys profile" not in " ".join(trainer.command(planned.starts[0]))
    assert "nsys profile" in " ".join(trainer.command(planned.runs[0]))
    job = in_a_job(planned.runs[0], str(tmp_path))
    assert job.returncode == 0
    assert re.fullmatch("megasweep: nsys is not on the PATH.*\ntrained\n", job.stdout)


def test_without_nsys_a_profile_is_refused_before_a_local_launch_and_in_a_job(tmp_path):
    (run,) = plan(["hardware=h100", NSYS, f"env.PATH={tmp_path}"]).runs
    short = run.updated(settings=run.settings | {TOOL_SETTING: "nsys"})
    with pytest.raises(UsageError, match="nsys is not on the PATH"):
        check_nsys([short], print)
    job = in_a_job(short, str(tmp_path))
    assert job.returncode == 127
    assert "nsys is not on the PATH" in job.stdout
    assert "trained" not in job.stdout


def test_a_run_whose_trace_is_missing_is_named():
    traced()
    assert "no trace in the run&#39;s folder" in page()


def test_a_copy_under_the_profiler_is_no_rival():
    runs = sweep(Path("out #1"), "gpus=2", "parallel.pp=1", f"{ARGS}profile=false,true").runs
    ranked = runs.dropna(subset="rank")
    assert (len(runs), sorted(ranked["rank"])) == (4, [1, 2])
    assert not ranked["megatron.args.profile"].any()
    assert "only repeats another under a profiler" in page()


def test_an_exported_script_keeps_its_traces_in_its_own_folder(capsys):
    assert main(["export", "hardware=h100", NSYS]) == 0
    line = r'nsys profile .*--output=.*"\$0".*/nsys-%h".* "\$run_dir" \\\n.*torchrun'
    assert re.search(line, capsys.readouterr().out)
    assert main(["export", "hardware=h100", *TORCH, MEMORY]) == 0
    script = capsys.readouterr().out
    assert '--tensorboard-dir "$run_dir"/tensorboard' in script
    assert '--memory-snapshot-path "$run_dir"/memory_snapshot.pickle' in script


def test_no_two_jobs_share_a_memory_snapshot():
    assert "--record-memory-history" not in plan(["hardware=h100", MEMORY]).starts[0].argv
    named = ["hardware=h100", MEMORY, f"{ARGS}memory_snapshot_path=/m.pickle"]
    assert plan(named).runs[0].flag("--memory-snapshot-path") == "/m.pickle"
    with pytest.raises(UsageError, match="overwrite each other's snapshot"):
        plan([*named, "gpus=1,2"])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["hardware=cpu", NSYS], "for nsys, which needs a GPU"),
        (["hardware=cpu", MEMORY], "a CPU has none"),
        (["hardware=cpu", *TORCH, f"{ARGS}profile_step_start=12"], "below profile_step_end=12"),
    ],
)
def test_a_profile_that_would_crash_is_rejected(overrides, words):
    with pytest.raises(UsageError, match=words):
        plan(overrides).require_runs()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (TORCH[1:], "does nothing without"),
        ([*TORCH, "train.train_iters=11"], "no trace is written"),
        ([*TORCH, "train.train_iters=12", f"{ARGS}profile_ranks=[0,1]"], "no such rank"),
        (TORCH, "can also slow the steps after its trace"),
        ([MEMORY], "no step time"),
    ],
)
def test_a_profile_that_would_disappoint_has_a_warning(overrides, words):
    (warning,) = plan(["hardware=h100", "gpus=1", *overrides]).warnings
    assert words in warning


def test_the_short_run_leaves_the_real_jobs_files_and_trackers_alone():
    job = "train_samples=6400 rampup_batch_size=[8,8,160] save_interval=5 lr_warmup_samples=800"
    flags = (ARGS + flag for flag in job.split())
    planned = plan(["hardware=h100", "gpus=1", "dtype=fp16", "trackers=[wandb]", *flags])
    (run,), folder = planned.runs, SweepFolder(planned.out)
    profile = plan_profile(folder, run, planned.launcher, tool="torch", steps=2, ranks=None)
    (short,) = profile.runs
    assert (short.start, short.tracking) == (None, None)
    left_out = "--save", "--load", "--wandb", "--tensorboard", "--pretrained", "--step-batch"
    assert [word for word in short.argv if word.startswith(left_out)] == []
    names = "train-samples", "global-batch-size", "lr-decay-samples", "lr-warmup-samples"
    assert [short.flag(f"--{name}") for name in names] == ["112", "16", "6400", "800"]
    assert float(short.flag("--initial-loss-scale")) < 2**16


@pytest.mark.parametrize(
    ("overrides", "arguments", "words"),
    [
        ("hardware=cpu", "--tool nsys", "nsys traces a GPU"),
        ("hardware=cpu gpus=2 parallel.tp=2", "--ranks 0,2", "has ranks 0 to 1"),
        ("hardware=cpu", "train.lr=1", "train.lr cannot change a folder's run"),
        ("hardware=cpu gpus=1,2", "", "has no winner"),
        ("workload=command workload.command=echo,true", "", "only"),
    ],
)
def test_what_cannot_be_profiled_is_refused(capsys, overrides, arguments, words):
    SweepFolder(Path()).add(plan(overrides.split()).manifest)
    assert main(["profile", ".", *arguments.split()]) == 2
    assert words in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.slow
def test_the_winner_of_a_sweep_over_rates_is_the_one_with_the_lowest_loss(capsys):
    def fast_if_low(run, step):
        return 100 + 1000 * run.settings["train.lr"]

    runs = sweep(Path("out"), "gpus=1", "train.lr=1e-3,1e-2", ms=fast_if_low).runs
    slower = Path(runs.set_index("train.lr").source[1e-2])
    slower.write_text(slower.read_text().replace("E+03", "E+00"))
    lower = Path(runs.set_index("train.lr").source[1e-3])
    lower.write_text(lower.read_text().replace("1.234010E+03", "1.300000E+00"))
    assert main(["profile", "out", *ON_SLURM]) == 0
    assert "lr-0.01, the winner" in capsys.readouterr().out
