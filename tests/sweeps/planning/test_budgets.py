"""`train.tokens` and its relatives. gpt_tiny's step is 16 x 32 = 512 tokens by default."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from megasweep.cli import main
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning import budgets
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.spec.datasets import write_dataset
from megasweep.sweeps.spec.schedule import DEFAULT_BATCH
from tests.helpers import ROOT, flag, write

ARGS = "+megatron.args."
COMMAND = "workload=command workload.command="


def planned(line, **options):
    return plan(["hardware=cpu", *shlex.split(line)], **options)


def only(line, **options):
    (run,) = planned(line, **options).runs
    return run


def with_file(text, line=""):
    write(Path("conf/sweep/own.yaml"), f"# @package _global_\n{text}\n")
    return only(f"sweep=own {line}", config_dir="conf")


@pytest.mark.parametrize("spelling", ["1e12", "1E+12", "1T", "1t", "1000B", "1_000_000_000_000"])
def test_a_budget_is_read_as_people_write_it(spelling):
    assert flag(only(f"train.tokens={spelling}"), "--train-iters") == "1953125000"
    assert flag(with_file(f"train:\n  tokens: {spelling}"), "--train-iters") == "1953125000"


def test_a_decimal_budget_is_exact():
    assert only("train.tokens=1.1T").settings["train.tokens"] == 1_100_000_000_000
    assert only("train.tokens=8.2M").settings["train.tokens"] == 8_200_000  # a float is 1 short


@pytest.mark.parametrize(
    "value", ["0", "-5", "1.5", "true", "inf", "nan", "1e30", "1G", "many", "[1e5,2e5]", "''"]
)
def test_nonsense_is_no_budget(value):
    with pytest.raises(UsageError, match=r"train\.tokens=.* is not valid: .* such as 1e12"):
        plan(["hardware=cpu", f"train.tokens={value}"])


def test_each_run_counts_its_steps_from_its_own_batch_and_sequence():
    runs = planned("train.tokens=100K train.global_batch_size=8,24 model.seq_length=16,32").runs
    shapes = [(flag(run, "--global-batch-size"), flag(run, "--seq-length")) for run in runs]
    # 100,000 tokens are 781.25, 390.6, 260.4 and 130.2 steps.
    assert dict(zip(shapes, (flag(run, "--train-iters") for run in runs), strict=True)) == {
        ("8", "16"): "781",
        ("8", "32"): "391",
        ("24", "16"): "260",
        ("24", "32"): "130",
    }


def test_a_swept_budget_names_its_runs():
    runs = planned("train.tokens=51200,2e5,1.5M").runs
    assert [run.name.rpartition("local_")[2] for run in runs] == [
        "tokens-51200",
        "tokens-200K",
        "tokens-1500K",
    ]
    assert [flag(run, "--train-iters") for run in runs] == ["100", "391", "2930"]


def test_a_budget_keeps_the_id_of_the_same_run_in_steps():
    in_tokens = only("train.tokens=51200 train.evals=4 train.eval_tokens=2560 job_tokens=1T")
    in_steps = only("train.train_iters=100 train.eval_interval=25 train.eval_iters=5")
    assert in_tokens.id == in_steps.id
    assert sorted(in_tokens.argv) == sorted(in_steps.argv)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train.tokens=1M train.train_iters=20", "train.tokens and train.train_iters decide"),
        (f"train.tokens=1M {ARGS}train-iters=7", "train.tokens and train.train_iters decide"),
        (f"train.tokens=1M {ARGS}train_samples=70", "megatron.args.train_samples=null takes"),
        ("train.tokens=1M train.tokens_per_parameter=2", "train.tokens_per_parameter=null takes"),
        ("train.evals=2 train.eval_interval=3", "train.evals and train.eval_interval decide"),
        ("train.eval_tokens=1K train.eval_iters=0", "train.eval_tokens and train.eval_iters"),
        ("train.tokens=511", "511 tokens, which is less than one step of train.global_batch"),
        ("train.tokens=1,000,000", "Commas sweep, so write a million as 1M"),
        ("train.tokens=100K train.evals=1000", "less than 1,000 steps .* as train.evals=1000"),
        ("train.tokens=10K train.log_interval=100", "as train.log_interval=100 needs"),
        ("train.tokens=10K train.common_batch_size=1024", "one step of train.common_batch_size"),
        ("train.evals=21", "more than the run's 20 steps"),
        ("train.tokens_per_parameter=0", "should be greater than 0"),
        ("hardware.gpu_hour_price=-1", "greater than or equal to 0"),
        ("hardware.gpu_hour_price=2,3", "hardware.gpu_hour_price changes no run"),
        ("job_tokens=1B,2B", "job_tokens changes no run"),
        (f"{COMMAND}\"'x {{tokens}}'\"", "needs a budget"),
        (f"{COMMAND}\"'x {{train_iters}}'\" train.tokens=1M", "not use train.global_batch_size or"),
        (f"{COMMAND}x train.tokens_per_parameter=2", "train.tokens_per_parameter"),
        ("workload=t5_encoder job_tokens=1B", "job_tokens does not apply to workload=t5_encoder"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        planned(line).require_runs()


@pytest.mark.parametrize("own", ["train: {train_iters: 7}", "train: {tokens_per_parameter: 9}"])
def test_a_typed_budget_replaces_a_files_length(own):
    assert flag(with_file(own, "train.tokens=51200"), "--train-iters") == "100"


def test_a_file_with_a_budget_and_steps_has_to_choose():
    with pytest.raises(UsageError, match=r"train\.train_iters=null takes the other away"):
        with_file("train: {tokens: 51200, train_iters: 7}")
    run = with_file("train: {tokens: 51200, train_iters: null, eval_tokens: 512, eval_iters: null}")
    assert (flag(run, "--train-iters"), flag(run, "--eval-iters")) == ("100", "1")


def test_the_defaults_that_count_as_unset_are_the_configs():
    train = yaml.safe_load((ROOT / "conf/config.yaml").read_text())["train"]
    assert (budgets._UNSET | {"global_batch_size": DEFAULT_BATCH}).items() <= train.items()


def test_a_growing_batch_gets_its_budget_in_samples():
    run = only(f"train.tokens=32000 {ARGS}step_batch_size_schedule=\"'0:4,1280:8,3840:16'\"")
    assert (flag(run, "--train-samples"), "--train-iters" in run.argv) == ("1000", False)
    assert run.settings["train.train_iters"] == 40 // 4 + 80 // 8 + 880 // 16
    ramp = f"train.tokens=32000 {ARGS}rampup_batch_size=[8,8,80]"
    assert only(ramp).settings["train.train_iters"] == 10 + 58  # 920 samples are 57.5 steps
    logged = only(f"{ramp} train.log_interval=10")
    assert (logged.settings["train.train_iters"], flag(logged, "--train-samples")) == (70, "1040")


def test_a_warm_up_in_samples_gets_whole_steps_in_samples():
    assert flag(only(f"train.tokens=100K {ARGS}lr_warmup_samples=9"), "--train-samples") == "3120"


def test_the_decay_of_wsd_follows_the_length():
    line = "train.tokens=51200,512000 train.lr_decay_style=WSD"
    for more, expected in (("", ["20", "200"]), ("train.lr_wsd_decay_fraction=0.1", ["10", "100"])):
        runs = planned(f"{line} {more}").runs
        assert [flag(run, "--lr-wsd-decay-iters") for run in runs] == expected


@settings(max_examples=25)
@given(st.integers(50_000, 10**13), st.integers(1, 5), st.sampled_from([1, 2, 5]))
def test_batches_that_divide_the_common_one_see_the_same_samples(tokens, evals, interval):
    sweep = planned(
        f"train.tokens={tokens} train.evals={evals} train.log_interval={interval} "
        "train.global_batch_size=4,6,48 train.common_batch_size=48 train.eval_tokens=5000"
    )
    lengths = ("--train-iters", "--eval-interval", "--eval-iters")
    ((trained, between, validated),) = {
        tuple(int(flag(run, name)) * int(flag(run, "--global-batch-size")) for name in lengths)
        for run in sweep.runs
    }
    assert (len(sweep.runs), between * evals, validated) == (3, trained, 144)
    assert abs(trained * 32 - tokens) <= 48 * 32 * evals * interval / 2


def test_the_advice_on_unequal_batches_mends_them():
    line = "train.tokens=100K train.global_batch_size=8,12"
    (warning,) = planned(line).warnings
    advice = re.findall(r"train\.\w+=\d+", warning)
    assert advice == ["train.common_batch_size=24", "train.eval_tokens=768"]
    assert planned(f"{line} {' '.join(advice)}").warnings == []
    (warning,) = planned(
        f"{line.replace('100K', '76800')} {advice[1]} train.eval_interval=50"
    ).warnings
    assert "train.evals=N in place of train.eval_interval" in warning
    assert planned("train.global_batch_size=8,12").warnings == []


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("train.tokens=700", "miss the budget by over 5%"),
        ("train.tokens=51200 data.path=few", "more than the data's 9,800 tokens for training"),
        (f"train.tokens=51200 {ARGS}lr_decay_iters=50", "decays over lr_decay_iters=50"),
        ("train.tokens=51200 train.common_batch_size=40", "16 does not divide"),
        ("train.common_batch_size=16", "does nothing without a budget"),
        ("train.lr_wsd_decay_fraction=0.1", "does nothing without train.lr_decay_style=WSD"),
        ("train.tokens_per_parameter=1", "a loss on mock data means nothing"),
        ("train.evals=15", "so there are 20 evaluations"),
        ("train.evals=2 train.eval_iters=0", "train.evals does nothing"),
        ("train.tokens=1T", "train.global_batch_size=16, the default"),
        ("job_tokens=1T", "train.global_batch_size=16, the default"),
    ],
)
def test_a_plan_warns_where_a_budget_misleads(line, warning):
    write_dataset(Path("few"), [[1] * 100] * 100, 10)
    (given_warning,) = planned(line).warnings
    assert warning in given_warning


def test_a_command_takes_the_steps_or_the_tokens():
    steps = only(
        f"{COMMAND}\"'x {{train_iters}} {{global_batch_size}} {{seq_length}}'\" train.tokens=1e5"
    )
    assert steps.argv == ["x", "195", "16", "32"]
    assert only(f"{COMMAND}\"'x {{tokens}}'\" train.tokens=1e12").argv == ["x", "1000000000000"]


@pytest.mark.parametrize(
    "workload",
    [
        "workload=t5_encoder",
        f"{COMMAND}x",
        "workload=function workload.function=os:getpid workload.inputs=os:getpid",
    ],
)
def test_a_workload_without_steps_refuses_a_budget(workload):
    with pytest.raises(UsageError, match="tokens=1000000 does not apply to workload="):
        planned(f"{workload} train.tokens=1M").require_runs()


def test_a_rehearsal_stays_short_and_an_export_does_not(capsys):
    job = ["model=gpt_126m", "hardware=h100", "train.global_batch_size=64", "train.tokens=1T"]

    def rehearsed(*more):
        assert main(["plan", *job, *more, "rehearse=true", "--json"]) == 0
        (run,) = json.loads(capsys.readouterr().out)["runs"]
        return run["id"], run["settings"]["train.train_iters"]

    assert rehearsed("train.evals=5", "train.eval_tokens=1B")[1] == rehearsed()[1] < 20
    assert rehearsed(f"{ARGS}rampup_batch_size=[16,16,1000]")[1] < 20
    assert main(["export", *job, "launcher=slurm"]) == 0
    script, errors = capsys.readouterr()
    assert "--train-iters 7629395" in script  # 1e12 / (64 x 2,048) = 7,629,394.53
    assert "the script asks Slurm for 60 minutes" in errors
