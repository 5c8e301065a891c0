import pandas as pd
import pytest

import megasweep
from tests.analysis.sweeps import sweep
from tests.helpers import ROOT, arguments_dump, iteration_line, write


@pytest.mark.parametrize(
    ("override", "dtype", "values"),
    [
        ("train.lr=1e-2,3", "float64", {0.01, 3.0}),
        ("model.hidden_size=32,64", "Int64", {32, 64}),
        ("model.qk_layernorm=false,true", "boolean", {False, True}),
        ("parallel.tp=1,2", "Int64", {1, 2}),
        ("parallel.recompute=none,full", "str", {"none", "full"}),
        ("parallel.distributed_optimizer=false,true", "boolean", {False, True}),
        ("train.micro_batch_size=1,2", "Int64", {1, 2}),
        ("env.NCCL_VERSION=2.10,2.2", "str", {"2.10", "2.2"}),
        ("megatron.args.adam_eps=1e-8,1", "float64", {1e-8, 1.0}),
        ("preset=none,throughput", "str", {"none", "throughput"}),
        ("train=short,te_convergence", "str", {"short", "te_convergence"}),
        ("megatron.args.lr=0.1,0.2", "float64", {0.1, 0.2}),
        ("megatron.args.exit-interval=4,5", "Int64", {4, 5}),
        ("data.attention_mask=false,true", "boolean", {False, True}),
    ],
)
def test_a_swept_setting_is_a_typed_column(tmp_path, override, dtype, values):
    runs = sweep(tmp_path, "gpus=2", "parallel.pp=1", override).runs
    column = runs[override.partition("=")[0]]
    assert (str(column.dtype), set(column)) == (dtype, values)
    assert runs.columns.is_unique


def test_a_swept_key_of_the_users_own_is_a_column(tmp_path):
    runs = sweep(tmp_path, "+heads=2,4", "model.hidden_size=${heads}0").runs
    assert dict(zip(runs["heads"], runs["model.hidden_size"], strict=True)) == {2: 20, 4: 40}


def test_a_setting_that_a_run_lacks_is_empty(tmp_path):
    column = sweep(tmp_path, "env.A=null,1").runs["env.A"]
    assert column.isna().sum() == 1
    assert column.dropna().tolist() == ["1"]


def test_a_log_is_not_given_a_sweeps_defaults(tmp_path):
    sweep(tmp_path / "sweep", "parallel.recompute=full")
    log = write(tmp_path / "a.log", arguments_dump(lr=0.5) + iteration_line(1, 2.0))
    runs = megasweep.load(tmp_path / "sweep", log).runs
    assert runs["parallel.recompute"][0] == "full"
    assert pd.isna(runs["parallel.recompute"][1])


def test_released_folders_have_the_columns():
    runs = megasweep.load(ROOT / "tests/data/sweep-v2-workloads").runs
    keys = [key for key in runs if key.startswith("workload.params.")]
    assert keys
    for key in keys:
        recorded = [settings[key] for settings in runs["settings"] if key in settings]
        assert runs[key].dropna().tolist() == recorded
