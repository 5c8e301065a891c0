"""`megasweep.plan` and `megasweep.run`. The notebook's test trains; these run `echo`."""

import doctest
import inspect
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import megasweep
from megasweep.cli import main
from tests.helpers import ECHOED_LOSS, write

HYDRA_APP = """
import hydra, megasweep
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from dataclasses import dataclass
from omegaconf import OmegaConf

@dataclass
class Config:
    lr: float = 0.5
    job: str = "${hydra:job.name}-${hydra:job.num}"

ConfigStore.instance().store(name="config", node=Config)
OmegaConf.register_new_resolver("double", lambda value: 2 * value)

@hydra.main(config_name="config", version_base="1.3")
def app(config):
    folder = HydraConfig.get().runtime.output_dir
    planned = megasweep.plan("hardware=cpu", f"train.lr=${{double:{config.lr}}}")
    results = megasweep.run(*ECHOED_LOSS, f"+workload.params.loss={config.lr}", f"out={folder}/s")
    assert HydraConfig.get().runtime.output_dir == folder
    assert hydra.compose("config").lr == 0.5
    print("result", config.job, planned.runs["train.lr"][0], results.runs["final_loss"][0])

app()
"""


def test_a_plan_has_the_fields_of_plan_json_and_each_swept_setting(capsys):
    sweep = [
        "model=gpt_126m",
        "hardware=h100",
        "gpus=1,2",
        "train.lr=1e-4,3e-4",
        "train.tokens=1e9",
    ]
    planned = megasweep.plan(*sweep)
    assert capsys.readouterr().out == ""
    assert main(["plan", *sweep, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed == json.loads(json.dumps(planned.to_dict()))
    runs = planned.runs
    assert list(runs)[: len(printed["runs"][0])] == list(printed["runs"][0])
    for field in ("id", "argv", "tp", "pred_days"):
        assert runs[field].tolist() == [run[field] for run in printed["runs"]]
    days = runs["pred_step_time_s"] * runs["train.train_iters"] / 86400
    assert runs["pred_days"].tolist() == pytest.approx(days.tolist(), rel=1e-3)
    assert runs.groupby("train.lr").size().to_dict() == {1e-4: 4, 3e-4: 4}
    assert list(Path().iterdir()) == []


def test_a_plan_shows_each_runs_own_name_and_folder():
    planned = megasweep.plan("hardware=cpu", "gpus=2", "+env.X=${run.name} ${run.dir}")
    for run in planned.runs.itertuples():
        assert run.env["X"] == f"{run.name} {planned.out}/runs/{run.id}"


def test_plans_see_the_files_as_they_are_now(tmp_path):
    for layers in (2, 4):
        write(tmp_path / "conf/model/mine.yaml", f"defaults: [gpt_tiny]\nnum_layers: {layers}")
        planned = megasweep.plan(["hardware=cpu", "model=mine"], config_dir=tmp_path / "conf")
        assert planned.runs["model.num_layers"].tolist() == [layers]
    with pytest.raises(megasweep.UsageError, match="Unknown model 'mine'"):
        megasweep.plan("model=mine")


@pytest.mark.parametrize("function", ["plan", "run"])
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lrr=1"], "Did you mean lr"),
        (["--help"], "In Python, the only flags"),
        (["--config-dir"], "expected one argument"),
        ([{"gpus": 2}], "not a dict"),
        (["hardware=cpu", "gpus=3", "parallel.tp=3"], "not divisible"),
        (["hydra/launcher=submitit_slurm"], "launcher=slurm"),
        (["+env.MY_TOKEN", "=hunter2hunter2"], "is not an override"),
        (["workload=exits", "--config-dir", "conf"], "tried to exit"),
    ],
)
def test_bad_input_raises_and_never_exits(function, overrides, message):
    write(Path("conf/workload/exits.yaml"), "_target_: exits_on_import.Mine")
    write(Path("conf/exits_on_import.py"), "raise SystemExit(3)")
    with pytest.raises(megasweep.UsageError, match=message):
        getattr(megasweep, function)(*overrides)
    assert [path.name for path in Path().iterdir()] == ["conf"]


def test_only_slurm_can_return_at_once():
    with pytest.raises(megasweep.UsageError, match="launcher=slurm"):
        megasweep.run("hardware=cpu", wait=False)


@pytest.mark.slow
def test_a_second_call_adds_to_the_first_and_leaves_the_process_as_it_was():
    before = dict(os.environ), signal.getsignal(signal.SIGINT), Path.cwd(), list(sys.path)
    first = megasweep.run(*ECHOED_LOSS, "+workload.params.loss=2", "out=o")
    both = megasweep.run(*ECHOED_LOSS, "+workload.params.loss=2,3", "out=o")
    assert (dict(os.environ), signal.getsignal(signal.SIGINT), Path.cwd(), sys.path) == before
    assert isinstance(both, megasweep.Results)
    assert (len(first.runs), both.exit_code, both.done(), both.wait()) == (1, 0, True, both)
    assert both.runs.set_index("workload.params.loss")["final_loss"].to_dict() == {2: 2.0, 3: 3.0}
    assert both.runs.equals(megasweep.load("o").runs)
    assert len(list(Path("o").glob("runs/*/attempt-*"))) == 2


@pytest.mark.slow
def test_threads_plan_and_run_at_once():
    def loss_of(value):
        sweep = [*ECHOED_LOSS, f"+workload.params.loss={value}", "out=o${workload.params.loss}"]
        assert megasweep.plan(*sweep).out.name == f"o{value}"
        return megasweep.run(*sweep).runs["final_loss"].tolist()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(loss_of, [2, 3])) == [[2.0], [3.0]]


@pytest.mark.slow
def test_a_failed_run_is_a_row_and_its_text_stays_text():
    hostile = "<script>alert(1)</script>"
    command = 'workload.command=echo "$X"; exit 3'
    sweep = ["hardware=cpu", "workload=command", "workload.shell=true", command, "out=<b>"]
    sweep += [f"+env.TAG={hostile},plain", "+env.X=${run.name} in ${run.dir}"]
    results = megasweep.run(*sweep)
    assert (results.exit_code, results.runs["status"].tolist()) == (1, ["failed"] * 2)
    for run in results.runs.itertuples():
        home = results.out / "runs" / run.run_id
        assert f"{run.name} in {home}\n" in (home / "attempt-1/train.log").read_text()
    for shown in (results, megasweep.plan(*sweep)):
        html = shown._repr_html_()
        assert "<td>&lt;script&gt;alert(1)&lt;/script&gt;</td>" in html
        assert "<script" not in html
        assert "<b>" not in html
        assert hostile in repr(shown)


@pytest.mark.slow
def test_it_works_inside_a_hydra_application():
    script = write(Path("mine.py"), f"ECHOED_LOSS = {ECHOED_LOSS!r}\n{HYDRA_APP}")
    printed = subprocess.check_output([sys.executable, script, "-m", "lr=2,3"], text=True)
    lines = [line for line in printed.splitlines() if line.startswith("result")]
    assert lines == ["result mine-0 4.0 2.0", "result mine-1 6.0 3.0"]


def public_parts():
    for name in megasweep.__all__:
        yield getattr(megasweep, name)
    for kind in (megasweep.Plan, megasweep.Sweep):
        methods = inspect.getmembers(kind, inspect.isfunction)
        yield from (method for name, method in methods if not name.startswith("_"))


@pytest.mark.parametrize("part", [megasweep, *public_parts()], ids=lambda part: part.__name__)
def test_each_public_name_has_an_example_that_holds(part):
    examples = doctest.DocTestParser().get_doctest(part.__doc__, {}, part.__name__, None, 0)
    assert examples.examples
    for example in examples.examples:  # those that would train are skipped below
        compile(example.source, part.__name__, "single")
    assert doctest.DocTestRunner().run(examples).failed == 0
