"""Event files that TensorBoard's own writer made, with the tags of each trainer."""

import math
import sys
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from megasweep import load
from megasweep.sweeps.errors import UsageError
from tests.helpers import arguments_dump, iteration_line, write

ARGUMENTS = {"train_iters": 8, "world_size": 2, "seq_length": 100, "lr": 0.1, "iteration": 0}


def events(path, steps, tags=None, *, at=0, offset=0.0, **arguments):
    """Each step takes half a second. Without `tags`, the file has Megatron's and its arguments."""
    (path := Path(f"{path}/events.out.tfevents.{at}.host.1.0")).parent.mkdir(0o777, True, True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for name, value in ({} if tags else ARGUMENTS | arguments).items():
            text = {"tag": f"{name}/text_summary", "tensor": {"string_val": [str(value).encode()]}}
            writer.write(Event(summary={"value": [text]}).SerializeToString())
        for step in steps:
            loss = 5 - step / 8 + offset
            for tag, value in (tags or {"batch-size": 8, "lm loss": None}).items():
                scalar = {"tag": tag, "simple_value": loss if value is None else value}
                event = Event(wall_time=at + step / 2, step=step, summary={"value": [scalar]})
                writer.write(event.SerializeToString())
    return path


def test_a_folder_of_runs_is_named_and_timed():
    events("boards/a/tb", range(1, 9))
    events("boards/b/tb", range(1, 6))
    runs = load("boards").runs
    assert list(zip(runs["name"], runs["status"], strict=True)) == [
        ("a/tb", "completed"),
        ("b/tb", "truncated"),
    ]
    assert (runs["step_ms_median"][0], runs["tokens_per_s_per_gpu"][0]) == (500, 8 * 100 / 2 / 0.5)


@pytest.mark.parametrize("tags", [None, {"lm loss": None}], ids=["megatron", "no arguments"])
def test_a_resumed_run_keeps_the_later_attempts_steps(tags):
    events("run", range(1, 7), tags, at=99)
    events("run", range(5, 9), tags, at=100, offset=1, iteration=4)
    results = load("run")
    assert len(results.runs) == 1
    assert list(results.steps["loss"]) == [5 - n / 8 + (n > 4) for n in range(1, 9)]


def test_runs_that_shared_a_folder_are_kept_apart():
    events("mixed", range(1, 5), at=0, lr=0.1)
    events("mixed", range(1, 9), at=10, lr=0.2, offset=1)
    events("mixed", range(5, 9), at=20, lr=0.1, iteration=4)
    runs = load("mixed").runs
    assert list(runs["name"]) == ["mixed#1", "mixed#2"]
    assert list(runs["final_loss"]) == [4, 5]


def test_a_file_that_is_cut_anywhere_gives_its_whole_steps():
    path = events("run", range(1, 9))
    whole, lasts = path.read_bytes(), []
    for end in range(len(whole) - 100, len(whole), 9):
        for zeros in (0, 64):
            path.write_bytes(whole[:end] + bytes(zeros))
            steps = load("run").steps
            assert list(steps["loss"]) == [5 - n / 8 for n in steps["iteration"]]
            lasts.append(steps["iteration"].max())
    assert {6, 7} <= set(lasts)


@pytest.mark.parametrize(
    "tags",
    [
        {"lm loss": None, "iteration-time": 0.25, "lm loss vs samples": 9, "grad-norm": 2},
        {"reduced_train_loss": None, "train_step_timing in s": 0.25, "grad_norm": 2},
        {"loss_metrics/global_avg_loss": None, "time_metrics/end_to_end(s)": 0.25, "grad_norm": 2},
    ],
    ids=["bridge", "nemo", "torchtitan"],
)
def test_other_trainers_are_read_by_their_tags(tags):
    results = load(events("run", range(1, 9), tags))
    run = results.runs.iloc[0]
    assert (run["status"], run["final_loss"], run["step_ms_median"]) == ("completed", 4, 250)
    assert set(results.steps["grad_norm"]) == {2}


def test_a_step_time_is_not_guessed_for_a_file_of_unknown_origin():
    assert math.isnan(load(events("run", range(1, 9), {"lm loss": None})).runs["step_ms_median"][0])


def test_a_loss_that_is_not_a_number_ends_the_run_as_nan():
    assert load(events("run", range(1, 9), offset=math.nan)).runs["status"][0] == "nan"


@pytest.mark.parametrize("dump", [arguments_dump(tensorboard_dir="tb", lr=0.1), ""])
def test_a_log_stands_for_its_own_event_files_only(dump):
    lines = "".join(iteration_line(n, 5 - n / 8, of=8) for n in range(1, 9))
    write(Path("jobs/a.log"), dump + lines)
    events("jobs/a/tb", range(1, 9), tensorboard_dir="tb")
    events("jobs/b/tb", range(1, 9), tensorboard_dir="tb", lr=0.2, offset=1)
    assert list(load("jobs").runs["name"]) == ["a", "b/tb"]


def test_a_file_that_cannot_be_read_says_why(monkeypatch):
    with pytest.raises(UsageError, match="no training loss"):
        load(events("other", range(3), {"accuracy": 1}))
    with pytest.raises(UsageError, match="no training loss"):
        load(write(Path("events.out.tfevents.1"), "not one at all"))
    path = events("run", range(3))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(UsageError, match=r"pip install \"\.\[tensorboard\]\""):
        load(path)
