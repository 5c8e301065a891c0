import math

import pytest

import megasweep
from megasweep.analysis.logs.reader import read_log
from megasweep.analysis.outcomes import judge
from tests.helpers import arguments_dump, iteration_line, write

ARGUMENTS = arguments_dump(
    data_parallel_size=2,
    fp8="hybrid",
    fp8_recipe="tensorwise",
    global_batch_size=8,
    hidden_size=64,
    params_dtype="torch.bfloat16",
    pipeline_model_parallel_size=1,
    seq_length=100,
    sequence_parallel=True,
    tensor_model_parallel_size=2,
    transformer_impl="transformer_engine",
    world_size=4,
)
STEPS = "".join(map(iteration_line, [1, 2, 3, 4], [4.0, 3.0, 2.0, 1.0], [900, 500, 100, 300]))
TRAINER = 'megasweep: trainer {"device": "cpu", "megatron": "0.19.2"}\n'


def memory(rank, peak):
    return f"[Rank {rank}] (after 2 iterations) memory (MB) | max allocated: {peak} | "


def validation(split, loss):
    values = f"lm loss value: {loss} | lm loss PPL: 7.0"
    return f" validation loss at iteration 4 on {split} set | {values} | \n"


@pytest.fixture
def load(tmp_path):
    return lambda text: megasweep.load(write(tmp_path / "train.log", text))


def test_a_log_becomes_a_run(load):
    text = ARGUMENTS + memory(0, 700.5) + memory(1, 600.0) + STEPS
    results = load(text + validation("validation", 2.0) + validation("test", 3.0))
    expected = {
        "status": "completed",
        "gpus": 4,
        "dp": 2,
        "tp": 2,
        "pp": 1,
        "sp": True,
        "dtype": "bf16",
        "fp8": "current",
        "impl": "te",
        "last_iteration": 4,
        "final_loss": 1.0,
        "val_loss": 2.0,
        "val_ppl": 7.0,
        "step_ms_median": 200.0,
        "tokens_per_s_per_gpu": 1000.0,
        "peak_memory_mb": 700.5,
        "fp8_emulated": False,
    }
    assert results.runs[list(expected)].to_dict("records") == [expected]
    assert results.steps.drop(columns="run_id").iloc[2].tolist() == [3, 2.0, 100.0, 1.25, 0.001]


def test_what_a_log_does_not_say_is_empty(load):
    run = load(memory(0, "0.00") + STEPS).runs.iloc[0]
    assert (
        run[["gpus", "sp", "dtype", "fp8", "val_loss", "tokens_per_s_per_gpu", "peak_memory_mb"]]
        .isna()
        .all()
    )


def test_fp8_flags_mean_nothing_with_the_local_implementation(load):
    assert load(ARGUMENTS.replace("transformer_engine", "local")).runs["fp8"].tolist() == ["none"]


def test_each_launch_in_a_file_is_a_run(load):
    runs = load(ARGUMENTS + iteration_line(1, 4.0) + ARGUMENTS + STEPS).runs
    assert runs["status"].tolist() == ["truncated", "completed"]
    assert runs["run_id"].is_unique


def test_a_line_cut_short_is_not_a_step(load):
    assert load(STEPS[:-100]).steps["iteration"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("header", "second_stamp", "expected"),
    [
        (TRAINER, "10:00:00.100000", [2.0, 100.0]),
        ("", "10:00:00.100000", [2.0, 100.0]),  # the clock shows that 500 ms is a mean
        ("", "10:00:00.500000", [3.0, 500.0]),
    ],
)
def test_the_averaged_second_line_is_undone(load, header, second_stamp, expected):
    first = iteration_line(1, 4.0, 900, stamp="10:00:00.000000")
    steps = load(header + first + iteration_line(2, 3.0, 500, stamp=second_stamp)).steps
    assert steps[["loss", "step_ms"]].iloc[1].tolist() == expected


def test_steps_skipped_by_the_loss_scaler_have_no_loss_and_are_no_failure(load):
    lines = [
        iteration_line(1, None, skipped=1),
        iteration_line(2, 3.0, skipped=1),
        iteration_line(3, 0.0, skipped=1),
        iteration_line(4, 2.0),
    ]
    results = load(TRAINER + "".join(lines))
    assert results.steps["loss"].tolist() == pytest.approx(
        [math.nan, 3.0, math.nan, 2.0], nan_ok=True
    )
    assert results.runs["status"].tolist() == ["completed"]


RESUMED = "  successfully loaded checkpoint from /c [ t 1/1, p 1/1 ] at iteration 4\n"
NCCL = "torch.distributed.DistBackendError: NCCL error: remote process exited\n"


@pytest.mark.parametrize(
    ("text", "exit_code", "status", "cause"),
    [
        (STEPS, 0, "completed", None),
        (arguments_dump(train_iters=4) + RESUMED, 0, "completed", None),
        (iteration_line(3, 1.0), 0, "truncated", "it stopped at iteration 3 of 4"),
        (STEPS + "KeyError: 'eval'\n", 1, "failed", "KeyError: 'eval'"),
        (iteration_line(4, None), 0, "nan", "the loss is NaN at iteration 4"),
        (iteration_line(4, None, skipped=1, nan=1), 0, "nan", "the loss is NaN at iteration 4"),
        (
            "RuntimeError: found NaN in grad\nTypeError: None\n",
            1,
            "nan",
            "RuntimeError: found NaN in grad",
        ),
        (
            NCCL + "[rank3]: torch.OutOfMemoryError: CUDA out of memory\n",
            1,
            "oom",
            "torch.OutOfMemoryError: CUDA out of memory",
        ),
        (NCCL + "IndexError: 7\n", 1, "failed", "IndexError: 7"),
        (
            NCCL + "megasweep: rank 1 was killed by SIGKILL\n",
            137,
            "failed",
            "rank 1 was killed by SIGKILL",
        ),
        (NCCL, 1, "nccl", NCCL.strip()),
        (
            "pretrain_gpt: error: unrecognized arguments: --x\n",
            2,
            "bad_args",
            "unrecognized arguments: --x",
        ),
        (TRAINER + "AssertionError: too wide\n", 1, "bad_args", "AssertionError: too wide"),
        (TRAINER + ARGUMENTS + "AssertionError: later\n", 1, "failed", "AssertionError: later"),
        ("", 3, "failed", "it exited with 3 and gave no reason"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_outcomes(tmp_path, text, exit_code, status, cause):
    outcome = judge(read_log(write(tmp_path / "train.log", text))[-1], exit_code)
    assert (outcome.status, outcome.cause) == (status, cause)


def test_a_folder_of_logs(tmp_path):
    write(tmp_path / "a/one.log", STEPS)
    write(tmp_path / "b/one.log", STEPS)
    write(tmp_path / "notes.txt", "not a log")
    assert megasweep.load(tmp_path).runs["name"].tolist() == ["a/one", "b/one"]
    with pytest.raises(megasweep.UsageError, match="no Megatron-LM training log"):
        megasweep.load(tmp_path / "notes.txt")
