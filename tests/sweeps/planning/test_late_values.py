"""An interpolation reads what the run will have, and never `auto` or null in its place."""

import pytest

from megasweep import UsageError
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.planning.rehearsal import rehearsal_of
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.tuning.space import space_of

NAME = "+megatron.args.wandb_exp_name="


def planned(*overrides):
    return plan(["hardware=h100", *overrides])


@pytest.mark.parametrize(
    ("key", "value", "overrides"),
    [
        ("model.name", "gpt_126m", ["model=gpt_126m"]),
        ("hardware.name", "h100", []),
        ("fp8.name", "hybrid", ["fp8=hybrid"]),
        ("workload.name", "megatron", []),
        ("dtype", "bf16", []),
        ("impl", "local", ["hardware=cpu"]),
        ("parity", "True", []),
        ("parallel.tp", "1", ["parallel=dp_only"]),
        ("model.ffn_hidden_size", "128", ["model.hidden_size=32"]),
        ("model.normalization", "LayerNorm", []),
        ("train.train_iters", "10", ["train.tokens=5120", "model.seq_length=32"]),
        ("train.global_batch_size", "48", ["train.global_batch_size=auto", "+n=3", "gpus=${n}"]),
        ("train.tokens", "1000000", ["train.tokens=1M"]),
        ("train.tokens", "1000000000000", ["train.tokens=1e12"]),
        ("train.seed", "1234", ["repeats=2"]),
        ("sizes.${model.name}", "7", ["+sizes={gpt_tiny:7}"]),
        ("hydra:runtime.choices.model", "gpt_tiny", []),
    ],
)
def test_the_folder_is_named_after_a_setting(tmp_path, key, value, overrides):
    assert planned(*overrides, f"out=out/${{{key}}}").out == tmp_path / "out" / value


@pytest.mark.parametrize(
    ("reading", "effect"),
    [
        ("+megatron.args.save_interval=${train.eval_interval}", "is left out"),
        ("+env.X=${model.num_experts}", "is left out"),
        ("out=o/e${model.num_experts}", "has the word None"),
    ],
)
def test_reading_a_setting_that_has_no_value_gets_a_warning(reading, effect):
    assert [text for text in planned(reading).warnings if effect in text]
    given = planned(reading, "model=moe_tiny", "train.eval_interval=5")
    assert [text for text in given.warnings if effect in text] == []


def test_a_budget_for_each_parameter_is_read_as_tokens():
    (run,) = planned("gpus=1", "train.tokens_per_parameter=20", "+env.X=${train.tokens}").runs
    step = run.settings["train.global_batch_size"] * run.settings["model.seq_length"]
    assert int(run.env["X"]) == pytest.approx(step * run.settings["train.train_iters"], abs=step)


def test_reading_a_setting_changes_no_run():
    reading = "out=${model.ffn_hidden_size}${model.normalization}${model.name}${parity}${dtype}"
    assert [run.id for run in planned("gpus=2", reading).runs] == [
        run.id for run in planned("gpus=2").runs
    ]


def test_each_run_reads_its_own_axes_and_seed():
    axes = ["gpus=4", "parallel.sp=auto", "train.micro_batch_size=auto", "repeats=2"]
    reading = [f"{NAME}tp${{parallel.tp}}-${{parallel.sp}}-${{train.seed}}", "+mine=${parallel.dp}"]
    runs = planned(*axes, *reading, "+env.X=${mine}x${train.micro_batch_size}").runs
    assert [run.layout for run in runs] == [run.layout for run in planned(*axes).runs]
    assert {run.tp for run in runs} == {1, 2, 4}
    for run in runs:
        assert run.flag("--wandb-exp-name") == f"tp{run.tp}-{run.sp}-{run.flag('--seed')}"
        assert run.env["X"] == f"{run.dp}x{run.micro_batch_size}"


@pytest.mark.parametrize(
    "reading",
    [
        f"{NAME}${{parallel.tp}}",
        "+env.X=${parallel.pp}",
        "+megatron.args.make_vocab_size_divisible_by=${parallel.tp}",  # which the start has too
        "+megatron.args.recompute_num_layers=${parallel.tp}",  # which a rule refuses for tp=4
    ],
)
def test_auto_gives_the_runs_that_the_listed_values_give(reading):
    common = ["gpus=4", "parallel.recompute=full", reading]
    by_auto, listed = planned(*common), planned(*common, "parallel.tp=1,2,4", "parallel.pp=1,2,4")
    assert {(r.id, r.start) for r in by_auto.runs} == {(r.id, r.start) for r in listed.runs}
    assert len(by_auto.runs) > 2


def test_an_auto_that_is_itself_interpolated_is_read_for_each_run():
    runs = planned("gpus=2", "+mine=auto", "parallel.tp=${mine}", "+env.X=${parallel.tp}").runs
    assert sorted((run.tp, run.env["X"]) for run in runs) == [(1, "1"), (1, "1"), (2, "2")]


def test_a_command_reads_its_own_axes():
    command = ["workload=command", "workload.command=train {tp} ${parallel.dp}x${parallel.tp}"]
    runs = planned("gpus=2", *command).runs
    assert sorted(run.argv for run in runs) == [["train", "1", "2x1"], ["train", "2", "1x2"]]


def test_a_search_and_a_rehearsal_read_their_own_axes():
    reading = ["hardware=h100", "gpus=16", "model=gpt_126m", "+env.X=${parallel.dp}"]
    space = space_of([*reading, "parallel=dp_only", "parallel.tp=auto"])
    short = [space.short_plan(index, 0).runs[0] for index in range(len(space.options))]
    small = rehearsal_of(plan([*reading, "rehearse=true", "rehearsal_ranks=4"])).plan.runs
    for runs in (short, small):
        assert len({run.dp for run in runs}) > 1
        assert [run.env["X"] for run in runs] == [str(run.dp) for run in runs]


def test_a_runs_folder_name_and_id_enter_no_id():
    reading = ["gpus=2", f"{NAME}${{run.name}}", "+env.X=${run.id} ${hydra:job.id} ${out}"]
    reading += ["+megatron.args.save=${run.dir}/own", "+megatron.args.save_interval=5"]
    found = planned(*reading)
    for run in map(SweepFolder(found.out).as_launched, found.runs):
        assert run.flag("--wandb-exp-name") == run.name
        assert run.flag("--save") == f"{found.out}/runs/{run.id}/own"
        assert run.env["X"] == f"{run.id} {run.id} {found.out}"
    assert len({run.start for run in found.runs}) == 1


def test_override_dirname_has_the_overrides_that_decide_the_runs(tmp_path):
    reading = ["+env.X=${hydra:job.override_dirname}", "out=o/${hydra:job.override_dirname}"]
    others = ["+env.MY_TOKEN=hunter2hunter2", "launcher.max_parallel=1", "validate=false"]
    found = planned("train.seed=1,2", "+env.A=b", *reading, *others)
    assert found.out == tmp_path / "o/+env.A=b,hardware=h100,train.seed=1,2"
    expected = [f"+env.A=b,hardware=h100,train.seed={seed}" for seed in (1, 2)]
    assert [run.env["X"] for run in found.runs] == expected
    excluding = "hydra.job.config.override_dirname.exclude_keys=[hardware]"
    assert planned("gpus=1", reading[1], excluding).out == tmp_path / "o/gpus=1"


def test_now_is_one_moment_for_the_whole_sweep():
    runs = plan(["sweep=demo_layouts,demo_precisions", "+env.X=${now:%S.%f}"]).runs
    assert len({run.env["X"] for run in runs}) == 1


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (["out=o/${parallel.tp}"], "out is one folder for all runs"),
        (["out=o/${run.name}"], "out cannot depend on a run's own folder"),
        (["parallel.etp=${parallel.tp}"], "as in parallel.tp=A,B"),
        (["+megatron.args.global_batch_size=${parallel.dp}"], "Give parallel.dp one value"),
        (["+sizes={a:1}", "+env.X=${sizes.${parallel.tp}}"], "inside another interpolation"),
        (["+env.X=${hydra:job.num}"], r"^\$\{hydra:job.num\} would change .* \$\{run.id\}"),
        (["+env.X=${hydra:launcher.partition}"], "has no value for a run"),
        (["trackers=[mlflow]", "tracking.mlflow_uri=${out}/store"], "Give out=DIR"),
        (["+env.X=${now:}"], "needs a format"),
        (["model.hidden_size=${model.ffn_hidden_size}"], "model.hidden_size"),
        (["+env.MY_TOKEN=abcdefgh${parallel.tp}"], "a secret, cannot vary"),
        (["+late_values.x=1"], "Unknown key late_values"),
        (["workload=command", "workload.shell=true", "workload.command=a ${run.name}"], "as code"),
    ],
)
def test_what_has_no_value_is_refused(overrides, advice):
    with pytest.raises(UsageError, match=advice):
        planned("gpus=2", *overrides)
