"""The predicted days and cost of a job, and the layouts that `layouts=` chooses by them."""

import json
import re

import pytest

import megasweep
from megasweep.cli import main
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.planning.plan import plan
from megasweep.sweeps.store.attempts import Record, Status, new_attempt
from megasweep.sweeps.store.folder import SweepFolder

LLAMA = ["model=llama3_8b", "hardware=h100", "preset=throughput", "train.global_batch_size=1024"]
JOB = [*LLAMA, "train.tokens=1e12"]
PRICE = "hardware.gpu_hour_price=2.5"
STEPS = 119_209  # 1e12 / (1,024 x 8,192) = 119,209.29
SMALL = ["model=gpt_126m", "hardware=h100", "train.global_batch_size=128", "train.tokens=2B"]
SMALL += ["train.micro_batch_size=auto", "parity=false"]


def printed(capsys, *arguments):
    assert main(list(arguments)) == 0
    return capsys.readouterr().out


def test_days_hours_and_cost_follow_from_the_step_time():
    runs = megasweep.plan(*JOB, PRICE, "gpus=64,128", "parallel.pp=1", "parallel.tp=2,4").runs
    assert len(runs) == 4
    for run in runs.itertuples():
        seconds = STEPS * run.pred_step_time_s
        assert run.pred_days == pytest.approx(seconds / 60 / 60 / 24, rel=1e-9)
        assert run.pred_job_gpu_hours == pytest.approx(seconds / 3600 * run.gpus, rel=1e-9)
        assert run.pred_gpu_hours == pytest.approx(run.pred_job_gpu_hours, rel=1e-9)
        assert run.pred_cost == pytest.approx(2.5 * run.pred_job_gpu_hours, rel=1e-9)
        # 6 N D operations, on GPUs of 989 TFLOP/s that are neither idle nor perfect.
        assert 0.25 < 6 * 8.03e9 * 1e12 / (seconds * run.gpus * 989e12) < 0.6


def test_a_short_run_can_stand_for_the_job():
    layout = ["gpus=64", "parallel.pp=1", "parallel.tp=2"]
    (full,), (plain,) = plan([*JOB, *layout]).runs, plan([*LLAMA, *layout]).runs
    (short,) = plan([*LLAMA, *layout, "job_tokens=1T", PRICE]).runs
    assert short.id == plain.id
    assert short.pred_days == pytest.approx(full.pred_days, rel=1e-5)
    assert short.pred_gpu_hours == pytest.approx(20 * 64 * short.pred_step_time_s / 3600)


def test_what_is_unknown_is_empty(capsys):
    unpriced = json.loads(printed(capsys, "plan", *SMALL, "layouts=one", "--json"))
    assert (unpriced["runs"][0]["pred_cost"], unpriced["totals"]["pred_cost"]) == (None, None)
    assert "cost" not in printed(capsys, "plan", *SMALL, "layouts=one")
    assert plan([*SMALL, "layouts=one", "hardware.gpu_hour_price=0"]).runs[0].pred_cost == 0
    on_a_cpu = megasweep.plan("hardware=cpu", "train.tokens=1M", PRICE).runs
    assert on_a_cpu[["pred_days", "pred_job_gpu_hours", "pred_cost"]].isna().all(axis=None)


def test_one_plan_says_how_many_gpus_a_job_needs(capsys):
    sweep = [*JOB, PRICE, "gpus=1,37,32,64,128"]
    found = json.loads(printed(capsys, "plan", *sweep, "--json"))
    fitting = [run for run in found["runs"] if run["pred_fits"] == "yes"]
    best = [
        min((run for run in fitting if run["gpus"] == gpus), key=lambda run: run["pred_days"])
        for gpus in (32, 64, 128)
    ]
    (job,) = found["jobs"]
    assert (job["tokens"], job["fastest"]) == (STEPS * 1024 * 8192, [run["id"] for run in best])
    launched = [run["pred_gpu_hours"] for run in found["runs"] if run["pred_fits"] != "no"]
    assert found["totals"]["pred_cost"] == pytest.approx(2.5 * sum(launched))

    title, _, *rows = printed(capsys, "plan", *sweep).split("\n\n")[-2].splitlines()
    assert re.match("1T tokens of llama3_8b on h100, .* as predicted", title)
    assert rows.pop(2).split(maxsplit=1) == ["37", "no layout is valid"]
    assert rows.pop(0).split(maxsplit=1) == ["1", "nothing fits"]
    for row, run in zip(rows, best, strict=True):
        gpus, days, low, _, high, hours, cost, name = row.replace(",", "").split()
        expected = [run[key] for key in ("gpus", "pred_days", "pred_job_gpu_hours", "pred_cost")]
        assert list(map(float, (gpus, days, hours, cost))) == pytest.approx(expected, rel=0.005)
        assert (float(low) < run["pred_days"] < float(high), name) == (True, run["name"])

    chosen = plan([*JOB, "gpus=32,64,128", "layouts=fastest"])
    assert ([run.id for run in chosen.runs], chosen.rejected) == (job["fastest"], [])
    limit = f"filter=pred_days <= {1.2 * best[1]['pred_days']}"
    assert [run.gpus for run in plan([*sweep, "layouts=fastest", limit]).runs] == [64, 128]


def test_runs_with_a_budget_are_listed_by_their_days():
    sweep = [*SMALL, "train.global_batch_size=8,512", "train.micro_batch_size=8"]
    runs = megasweep.plan(*sweep).runs
    assert runs["pred_days"].is_monotonic_increasing
    assert not runs["pred_step_time_s"].is_monotonic_increasing


def test_each_gpu_can_have_its_price():
    by_name = "hardware.gpu_hour_price='${prices.${hydra:runtime.choices.hardware}}'"
    prices = ["+prices={h100:2,b200:5}", by_name]
    runs = plan([*SMALL, "hardware=h100,b200", "layouts=one", *prices]).runs
    assert [run.pred_cost / run.pred_job_gpu_hours for run in runs] == pytest.approx([2, 5])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*SMALL, "filter=pred_cost < 5"], "Set hardware.gpu_hour_price"),
        (["hardware=cpu", "filter=pred_days < 5"], "reads pred_days, which is not known"),
        (["hardware=cpu", "workload=t5_encoder", "layouts=one"], "layouts=one"),
    ],
)
def test_a_choice_needs_its_predictions(overrides, message):
    with pytest.raises(UsageError, match=message):
        plan(overrides)


def test_a_time_limit_that_would_end_the_job_is_named():
    job = [*JOB, "gpus=64", "layouts=fastest", "launcher=slurm"]
    minutes = plan(job).runs[0].pred_days * 24 * 60
    (warning,) = plan(job).warnings
    assert (
        f"timeout_min=60 would end it early, since its steps are predicted to take {minutes:,.0f}"
        in warning
    )
    job += [f"launcher.timeout_min={int(minutes / 9.5)}", "launcher.max_requeues=9"]
    assert len(plan(job).warnings) == 1  # without checkpoints, a requeue starts again
    assert plan([*job, "+megatron.args.save_interval=100"]).warnings == []


def test_one_layout_takes_more_gpus_only_where_they_pay():
    def gpus(tokens, counts):
        (run,) = plan([*SMALL, f"train.tokens={tokens}", f"gpus={counts}", "layouts=one"]).runs
        return run.gpus

    assert (gpus("10M", "1,2,4,8"), gpus("100B", "1,2,4,8")) == (1, 8)
    assert gpus("100B", "[8,4,2,1]") == gpus("100B", "128,8,1") == 8


def test_where_nothing_fits_the_nearest_is_shown():
    everything = plan([*JOB, "model=llama3_70b", "gpus=2,4"]).runs
    (run,) = plan([*JOB, "model=llama3_70b", "gpus=2,4", "layouts=one"]).runs
    least = min(one.pred_peak_mem_gb for one in everything)
    assert (run.pred_fits, run.pred_peak_mem_gb) == ("no", least)


def chosen_after(status, *overrides):
    sweep = [*SMALL, "layouts=one", "out=o"]
    folder = SweepFolder((first := plan(sweep)).out)
    folder.root.mkdir()
    (run,) = folder.add(first.manifest).runs
    new_attempt(folder.home(run)).write(Record(status=status))
    return run, *plan([*sweep, *overrides]).runs


def test_a_trained_layout_stays_when_the_predictions_change():
    smaller = "hardware.memory_gb=20"
    first, second = chosen_after(Status.COMPLETED, smaller)
    assert first.id == second.id != plan([*SMALL, "layouts=one", smaller]).runs[0].id


def test_a_layout_that_ran_out_of_memory_gives_way_to_a_smaller_one():
    first, second = chosen_after(Status.OOM)
    assert second.pred_peak_mem_gb < first.pred_peak_mem_gb
