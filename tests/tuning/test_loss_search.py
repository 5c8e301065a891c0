"""The search for loss: its decisions on logs whose answers are known, and one real search."""

import json
import math
import sys
from pathlib import Path

import pytest

from megasweep import UsageError
from megasweep.cli import main
from megasweep.launchers.validation.validator import Validator
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.store.attempts import Record, Status, new_attempt
from megasweep.tuning.loss.space import loss_space_of
from megasweep.tuning.loss.summary import exit_code, summary_of
from megasweep.tuning.loss.text import print_summary
from megasweep.tuning.loss.tuner import LossTuner
from tests.helpers import iteration_line, megasweep, real_text, write

JOB = ["hardware=cpu", "parity=false", "validate=false", "out=o"]
RATE = "train.lr=tag(log,interval(1e-4,1e-1))"
BUDGET = ["train.tokens=16384", "model.seq_length=32"]
SIX_MINUTES = {"started_at": "2026-01-05 10:00:00+00:00", "ended_at": "2026-01-05 10:06:00+00:00"}


class Scripted:
    """`answer` gives the loss for a run's settings, or the status that it ends with."""

    def __init__(self, folder, answer):
        self.folder, self.answer, self.launched = folder, answer, []
        self.validator = Validator(plan(["hardware=cpu"]), print)

    def launch(self, jobs, found, hours_left, lock):
        for run in jobs:
            answer, steps = self.answer(run.settings), run.settings["train.train_iters"]
            self.launched.append(run.settings)
            status = answer if isinstance(answer, Status) else Status.COMPLETED
            loss, last = (1.0, steps // 2) if isinstance(answer, Status) else (answer, steps)
            attempt = new_attempt(self.folder.home(run))
            lines = (iteration_line(n, loss, of=steps) for n in range(1, last + 1))
            attempt.log.write_text("".join(lines))
            attempt.write(Record(status=status, last_iteration=last, **SIX_MINUTES))


def searched(answer, *overrides):
    space = loss_space_of([*JOB, *overrides])
    runner = Scripted(space.folder, answer)
    with space.folder.locked(print) as lock:
        tuner = LossTuner(space, runner, lock)
        return summary_of(space, tuner.candidates, tuner.run()), runner.launched


def bowl(settings):
    return 3 + 0.03 * math.log(settings["train.lr"] / 1e-2) ** 2


def rates(launched):
    return [settings["train.lr"] for settings in launched]


@pytest.mark.slow
def test_it_finds_the_best_rate_and_a_second_command_launches_nothing(capsys):
    def answer(settings):
        return Status.DIVERGED if settings["train.lr"] > 0.03 else bowl(settings)

    summary, launched = searched(answer, RATE, "tune.max_runs=10")
    assert summary["winner"]["loss"] < 3 * 1.005
    assert len(set(rates(launched))) == 10
    assert "diverged" in {run["outcome"] for run in summary["runs"]}
    assert (summary["stop"]["reason"], exit_code(summary)) == ("max_runs", 0)
    assert searched(answer, RATE, "tune.max_runs=10") == (summary, [])
    (winner,) = plan([*JOB, *summary["winner"]["overrides"]]).runs
    assert [winner.id] == summary["winner"]["run_ids"]
    print_summary(summary | {"report": None})
    assert f"Best settings: train.lr={winner.settings['train.lr']}" in capsys.readouterr().out


@pytest.mark.slow
def test_an_interrupt_changes_nothing_and_another_seed_draws_other_points():
    _, whole = searched(bowl, RATE, "tune.max_runs=7", "out=whole")
    before = []

    def interrupted(settings):
        if len(before) == 5:
            raise KeyboardInterrupt
        before.append(settings)
        return bowl(settings)

    with pytest.raises(KeyboardInterrupt):
        searched(interrupted, RATE, "tune.max_runs=7")
    _, after = searched(bowl, RATE, "tune.max_runs=7")
    assert rates(before + after) == rates(whole)
    _, other = searched(bowl, RATE, "tune.max_runs=3", "tune.seed=1", "out=other")
    assert rates(other) != rates(whole)[:3]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_slope_to_the_smallest_batch(seed):
    def answer(settings):
        return bowl(settings) + 0.1 * math.log(settings["train.global_batch_size"] / 8)

    space = [RATE, "train.global_batch_size=8,16,32,64", *BUDGET, f"tune.seed={seed}"]
    summary, _ = searched(answer, *space, "tune.max_runs=10")
    assert summary["winner"]["loss"] < 3 * 1.005


def test_the_hours_count_across_commands():
    summary, first = searched(bowl, RATE, "tune.max_gpu_hours=0.25")
    assert (len(first), summary["stop"]["reason"]) == (2, "max_gpu_hours")
    summary, second = searched(bowl, RATE, "tune.max_gpu_hours=0.35")
    assert (len(second), summary["cost"]["gpu_hours"]) == (1, pytest.approx(0.3))


def test_a_pruned_run_never_wins_and_is_continued_on_request():
    def answer(settings):
        return bowl(settings) if settings["train.lr"] == 0.0032 else Status.PRUNED

    summary, first = searched(answer, RATE, "tune.max_runs=3")
    assert [entrant["name"] for entrant in summary["searches"][0]["ranking"]] == ["train.lr=0.0032"]
    summary, second = searched(bowl, RATE, "tune.max_runs=3", "launcher.prune=false")
    assert rates(second) == rates(first)[1:]
    assert len(summary["searches"][0]["ranking"]) == 3


@pytest.mark.slow
def test_finalists_are_repeated_and_tie_within_the_seeds_noise():
    def noisy(settings):
        seed = settings["train.seed"] - 1234
        return 3 - settings["train.lr"] / 100 + seed * math.sin(1e5 * settings["train.lr"]) / 50

    summary, launched = searched(
        noisy, RATE, "tune.max_runs=6", "tune.repeats=2", "tune.finalists=2"
    )
    assert [settings["train.seed"] for settings in launched] == [1234] * 4 + [1235] * 2
    assert sorted(rates(launched[4:])) == sorted(rates(launched[:4]))[2:]
    assert (len(summary["winner"]["losses"]), len(summary["searches"][0]["ties"])) == (2, 1)


@pytest.mark.slow
def test_a_best_at_the_end_of_its_interval_is_named():
    summary, _ = searched(bowl, "train.lr=tag(log,interval(1e-5,1e-3))", "tune.max_runs=14")
    assert summary["searches"][0]["edges"] == {"train.lr": "upper"}


@pytest.mark.slow
def test_batches_are_whole_and_compared_at_equal_tokens():
    batch = "train.global_batch_size=tag(log,int(interval(4,64)))"
    _, launched = searched(bowl, RATE, batch, *BUDGET, "gpus=2", "parallel.dp=2", "tune.max_runs=5")
    batches = [settings["train.global_batch_size"] for settings in launched]
    assert len(set(batches)) > 2
    for size, settings in zip(batches, launched, strict=True):
        assert size % 2 == 0
        assert abs(size * settings["train.train_iters"] - 512) < size


@pytest.mark.slow
def test_each_size_has_a_search_of_its_own():
    def answer(settings):
        return bowl(settings) + 32 / settings["model.hidden_size"]

    summary, launched = searched(answer, RATE, "model.hidden_size=32,64", "tune.max_runs=4")
    assert [settings["model.hidden_size"] for settings in launched] == [32, 64] * 2
    assert (summary["searched_apart"], summary["winner"]) == (["model.hidden_size"], None)
    assert [len(search["ranking"]) for search in summary["searches"]] == [2, 2]


def test_a_search_in_which_nothing_finishes_has_no_winner():
    summary, _ = searched(lambda settings: Status.NAN, RATE, "tune.max_runs=5")
    assert (summary["winner"], exit_code(summary), len(summary["runs"])) == (None, 1, 5)


def test_a_damaged_list_of_points_is_named():
    searched(bowl, RATE, "tune.max_runs=1")
    Path("o/search.json").write_text('{"format_version": 1')
    with pytest.raises(UsageError, match=r"search\.json is damaged"):
        searched(bowl, RATE)


def test_an_interval_may_stand_in_a_file():
    text = "# @package _global_\nhydra:\n  sweeper:\n    params:\n      train.lr: "
    write(Path("conf/sweep/mine.yaml"), text + "tag(log, interval(1e-4, 1e-1))")
    (rate,) = loss_space_of([*JOB, "sweep=mine"], config_dir="conf").dimensions
    assert (rate.low, rate.high, rate.is_log) == (1e-4, 1e-1, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.lr=interval(1e-2,1e-3)", "the lower one first"),
        ("train.lr=tag(log,interval(0,1))", "above 0"),
        ("train.lr=tag(lgo,interval(0.1,1))", "The only one is log"),
        ("train.lrr=interval(0.1,1)", "train.lr"),
        ("parallel.tp=interval(1,2)", "an axis of the layout"),
        ("model.num_layers=int(interval(1,4))", "the losses do not compare"),
        ("train.global_batch_size=interval(8,64)", "int(interval(8,64))"),
        ("train.global_batch_size=int(interval(8,64))", "Give train.tokens"),
        (f"{RATE} train.seed=1,2", "the luckiest"),
        (f"{RATE} tune.steps=20", "only for a search for a layout"),
        (f"{RATE} repeats=2", "tune.repeats"),
        (f"{RATE} tune.max_runs=null", "would never end"),
        (f"{RATE} tune.max_gpu_hours=1e-9", "less than the first run"),
        (f"{RATE} rehearse=true", "no rehearsal"),
        ("gpus=2 tune.seed=1", "needs an interval()"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused_and_leaves_no_folder(overrides, message, capsys):
    assert main(["tune", *JOB, *overrides.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("o").exists()


def test_run_names_the_command_for_an_interval_and_tune_names_its_extra(capsys, monkeypatch):
    assert main(["run", *JOB, RATE]) == 2
    assert "`megasweep tune` searches it" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["tune", *JOB, RATE]) == 2
    assert '".[optuna]"' in capsys.readouterr().err


@pytest.mark.training
def test_a_real_search_prunes_what_is_behind_and_ends_in_its_report():
    real_text()
    job = ["data.path=text", "model.vocab_size=256", "model.seq_length=16", "tune.max_runs=4"]
    job += ["train.micro_batch_size=16", "train.train_iters=32"]
    wide = "train.lr=tag(log,interval(1e-5,3))"
    summary = json.loads(megasweep("tune", *JOB, *job, wide, "--json").stdout)
    assert 1e-3 < summary["winner"]["settings"]["train.lr"] < 0.1
    assert {"finished", "pruned"} <= {run["outcome"] for run in summary["runs"]}
    assert summary["cost"]["steps"] < summary["cost"]["steps_in_full"]
    assert "The best setting is" in Path(summary["report"]).read_text()
