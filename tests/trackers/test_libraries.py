"""Real Megatron writes to the real libraries, with W&B offline and MLflow in a folder."""

import json
import shutil
import struct
from types import SimpleNamespace

import pytest

from megasweep import load
from tests.conftest import LAYOUTS
from tests.helpers import losses, megasweep

pytestmark = pytest.mark.training
KEY = "0123456789abcdef0123456789abcdef01234567"
SWEEP = [
    *(*LAYOUTS, "gpus=1,2", "parallel.tp=1", "parallel.pp=1", "parity=false", "validate=false"),
    *("train.train_iters=6", "train.split=90,5,5", "train.eval_iters=1"),
    *("+megatron.args.save_interval=4", "+megatron.args.exit_interval=4"),
    "+megatron.args.timing_log_level=1",
]
ALL = "trackers=[tensorboard,wandb,mlflow]"
RESTARTED, RESUMED = (f"gpt_tiny_dp{dp}_tp1_pp1_fp32_local" for dp in (1, 2))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two runs stop at step 4. One then resumes, and the other has lost its checkpoint."""
    out = tmp_path_factory.mktemp("tracked") / "my rates"
    env = {"WANDB_API_KEY": KEY, "WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": ""}
    megasweep("run", *SWEEP, ALL, f"out={out}", env=env, cwd=out.parent, expect=1)
    ids = load(out).runs.set_index("name")["run_id"]
    shutil.rmtree(out / "runs" / ids[RESTARTED] / "checkpoints")
    megasweep("run", *SWEEP, ALL, f"out={out}", env=env, cwd=out.parent, expect=1)
    results = load(out)
    curves = {name: curve.dropna().to_dict() for name, curve in losses(results).items()}
    assert {name: len(curve) for name, curve in curves.items()} == {RESTARTED: 4, RESUMED: 6}
    return SimpleNamespace(out=out, ids=ids, results=results, curves=curves)


def wandb_records(path):
    """W&B has no reader of its own for this file, which is in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 2**15) < 7:
            place += left
        length, kind = struct.unpack_from("<HB", content, place + 4)
        record += content[place + 7 : (place := place + 7 + length)]
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def test_wandb_has_one_labelled_run_for_all_attempts(sweep):
    wandb_ids = set()
    for dp, name in enumerate((RESTARTED, RESUMED), 1):
        files = sorted(sweep.out.glob(f"runs/{sweep.ids[name]}/wandb/offline-run-*/*.wandb"))
        records = [record for file in files for record in wandb_records(file)]
        opened = [record.run for record in records if record.HasField("run")]
        assert len(files) == 2
        assert {(r.display_name, r.run_group, r.project) for r in opened} == {
            (name, "my rates", "megasweep")
        }
        config = values(opened[0].config.update)
        assert (config["parallel.dp"], config["train.lr"], config["hidden_size"]) == (dp, 1e-3, 64)
        history = [values(record.history.item) for record in records if record.HasField("history")]
        curve = {row["_step"]: row["lm loss"] for row in history}
        assert curve == pytest.approx(sweep.curves[name], abs=1e-5)
        assert {"iteration-time", "forward-backward-time"} <= history[-1].keys()
        wandb_ids |= {run.run_id for run in opened}
    assert len(wandb_ids) == 2


def test_mlflow_has_each_step_of_each_run_once(sweep, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    client = MlflowClient((sweep.out / "mlruns").as_uri())
    runs = client.search_runs([client.get_experiment_by_name("my rates").experiment_id])
    runs.sort(key=lambda run: run.info.run_name)
    assert [
        (r.info.run_name, r.data.params["parallel.dp"], r.data.tags["group"]) for r in runs
    ] == [
        (RESTARTED, "1", "my rates"),
        (RESUMED, "2", "my rates"),
    ]
    for run in runs:
        history = client.get_metric_history(run.info.run_id, "lm loss")
        curve = sweep.curves[run.info.run_name]
        assert [point.step for point in history] == list(curve)
        assert [point.value for point in history] == pytest.approx(list(curve.values()), abs=1e-5)
    assert runs[1].info.status == "FINISHED"
    validation = sweep.results.runs["val_loss"][1]  # and not the test loss, which has its tag
    assert runs[1].data.metrics["lm loss validation"] == pytest.approx(validation, abs=1e-5)


def test_tensorboard_shows_each_run_under_its_name(sweep):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    board = EventMultiplexer().AddRunsFromDirectory(str(sweep.out / "tensorboard")).Reload()
    assert set(board.Runs()) == {RESTARTED, RESUMED}
    curve = {point.step: point.value for point in board.Scalars(RESUMED, "lm loss")}
    assert curve == pytest.approx(sweep.curves[RESUMED], abs=1e-5)


def test_event_files_alone_give_what_the_logs_do(sweep):
    events, logs = load(sweep.out / "tensorboard"), sweep.results
    same = ["name", "status", "dp", "tp", "dtype", "impl", "device", "last_iteration"]
    assert events.runs[same].equals(logs.runs[same])
    assert (losses(events) - losses(logs)).abs().max(axis=None) < 1e-5
    assert list(events.steps["iteration"]) == list(logs.steps["iteration"])
    assert events.runs["step_ms_median"][0] == pytest.approx(
        logs.runs["step_ms_median"][0], abs=0.1
    )
    assert list(events.validations["split"]) == list(logs.validations["split"]) != []
    assert list(events.validations["loss"]) == pytest.approx(list(logs.validations["loss"]))
    plain = load(logs.runs["source"][1]).runs
    assert events.runs["settings"][1] == plain["settings"][0]


def test_no_run_is_counted_twice(sweep):
    both = load(sweep.out, sweep.out / "tensorboard")
    assert list(both.runs["run_id"]) == list(sweep.ids)
    assert both.skipped["reason"].str.contains("whose log is read").sum() == 4


def test_the_report_says_where_the_curves_are_and_no_file_holds_the_key(sweep):
    assert f"{sweep.out}/tensorboard/{RESUMED}</code>" in (sweep.out / "report.html").read_text()
    assert [*sweep.out.parent.iterdir()] == [sweep.out]
    assert not [p for p in sweep.out.rglob("*") if p.is_file() and KEY.encode() in p.read_bytes()]
    written = [record for p in sweep.out.rglob("*.wandb") for record in wandb_records(p)]
    assert {record.WhichOneof("record_type") for record in written}.isdisjoint({"output_raw"})
    assert written


def test_a_completed_run_is_not_launched_again_for_a_tracker(layouts_sweep, tmp_path):
    out, command, _ = layouts_sweep
    shutil.copytree(out, "copy")
    said = megasweep(*command[:-1], "trackers=[wandb]", "out=copy").stdout
    assert "nothing is left to launch" in said
    assert "5 runs completed without wandb" in said
    assert load("copy").runs["differs_from_plan"].isna().all()
