"""The command line, where nothing has to be trained."""

import json
import sys

import pytest
import yaml

from megasweep.cli import main
from tests.helpers import ROOT, megasweep, write

SAMPLE = ROOT / "tests/data/sweep-v1"
BAD_INPUT = [
    ("model=gpt_126", "Did you mean gpt_126m? Valid choices: deepseek_tiny, deepseek_v3"),
    ("dtype=fp32,fp64", "Valid choices: auto, bf16, fp16, fp32"),
    ("modle=gpt_tiny", "Did you mean model?"),
    ("tp=2", "Did you mean parallel.tp?"),
    ("train.lrr=1", "Did you mean lr?"),
    ("train.lrr=1,2", "Did you mean lr?"),
    ("+train.lrr=1", "+megatron.args.lrr"),
    ("gpus=0", "gpus=0 is not valid: it should be greater than 0"),
    ("gpus=two", "valid integer"),
    ("gpus=true", "should be a number"),
    ("gpus=99999999999", "1048576"),
    ("gpus", "KEY=VALUE"),
    ("gpus=range(1", "Cannot read the override"),
    ("gpus=range(2,2)", "empty"),
    ("model=glob(zz*)", "empty"),
    ("train.lr=interval(0,1)", "continuous"),
    ("train.lr=nan", "finite"),
    ("train.lr_decay_style=cos", "'cosine'"),
    ("train.split=98;2", "98,2,0"),
    ("parallel.tp=-1", "or auto"),
    ("parallel.sp=maybe", "true, false or auto"),
    ("parallel.tp=2", "set gpus=2"),
    ("out=${nowhere}", "nowhere"),
    ("data.path=~nobody-here/x", "does not exist"),
    ("megatron.path=~nobody-here", "does not exist"),
    ("+megatron.args.context_parallel_size=2", "cp=2 = 2 does not divide gpus=1"),
    ("data.path=nothing", "nothing.idx does not exist"),
    ("data.path=[0.5,a,0.5]", "not a blend"),
    ("megatron.path=nothing", "nothing does not exist"),
    ("megatron.path=.", "has no pretrain_gpt.py"),
    ("+megatron.args.bf16=true", "is set by dtype="),
    ("+megatron.args.save=x gpus=2", "overwrite each other"),
    ("+env.CUDA_VISIBLE_DEVICES=0", "launcher.devices"),
    ("+env.A_TOKEN=choice(a,b)", "cannot vary"),
    ("launcher.max_parallel=1,2", "cannot vary"),
    ("train.seed=range(1,100002)", "max_points"),
    ("--config-dir nothing", "not a folder"),
    ("--config-name nothing", "nothing"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_INPUT)
def test_bad_input_is_explained_and_launches_nothing(tmp_path, capsys, arguments, message):
    assert main(["run", "hardware=cpu", *arguments.split()]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error) < 500
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("out", ["file", "file/below", "/proc/sweep"])
def test_an_unwritable_folder(tmp_path, capsys, out):
    write(tmp_path / "file", "mine")
    assert main(["run", "hardware=cpu", "validate=false", f"out={out}"]) == 2
    assert "Choose another with out=DIR" in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    "command",
    ["status nothing", "status .", "report nothing", "report .", "report ~nobody-here", "rnu"],
)
def test_other_commands_explain_themselves(capsys, command):
    assert main(command.split()) == 2
    assert capsys.readouterr().err.startswith("megasweep: ")


def test_a_report_replaces_nothing_but_html(tmp_path):
    manifest = write(tmp_path / "sweep.json", "mine")
    assert main(["report", str(SAMPLE), "-o", str(manifest)]) == 2
    assert manifest.read_text() == "mine"


def test_plan_prints_json_and_nothing_else(tmp_path):
    plan = json.loads(
        megasweep("plan", "hardware=cpu", "--json", "gpus=2", "parallel.sp=true").stdout
    )
    shared = {"gpus", "dp", "tp", "pp", "sp", "dtype", "fp8", "impl"}
    (run,) = plan["runs"]
    assert run.keys() >= shared | {"id", "name", "argv"}
    assert run["sp"] is True
    assert [point.keys() >= shared | {"reasons"} for point in plan["rejected"]] == [True, True]
    assert not list(tmp_path.iterdir())


def test_an_empty_plan_still_prints_its_json(capsys):
    assert main(["plan", "hardware=cpu", "fp8=mxfp8", "--json"]) == 2
    plan = json.loads(capsys.readouterr().out)
    assert (plan["runs"], len(plan["rejected"])) == ([], 1)


def test_plan_lists_runs_and_reasons(capsys):
    assert main(["plan", "hardware=h100", "model=gpt_126m", "gpus=8", "parallel.pp=1"]) == 0
    output = capsys.readouterr().out
    assert "gpt_126m_dp2_tp4_pp1_bf16_te" in output
    assert "12 heads are not divisible by tp=8" in output
    assert output.endswith("3 runs and 1 rejected point, for hardware=h100.\n")


@pytest.mark.slow
def test_run_is_a_hydra_application(tmp_path):
    write(tmp_path / "conf/train/mine.yaml", "lr: 0.5\nmin_lr: ${train.lr}")
    options = ["--config-dir", "conf", "train=mine", "gpus=2,4"]
    config = yaml.safe_load(megasweep("run", *options, "--cfg", "job", "--resolve").stdout)
    assert (config["train"]["min_lr"], config["gpus"]) == (0.5, 2)
    sweeper = megasweep("run", "sweep=te_convergence", "--cfg", "hydra", "-p", "hydra.sweeper")
    assert "params" in yaml.safe_load(sweeper.stdout)
    shown = megasweep("run", *options, "--help").stdout
    assert "train: mine, short, te_convergence" in shown
    assert ("--resolve" in shown, "--shell-completion" in shown) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"torch", "pandas", "hydra"}),
        (["run", "--help"], {"torch", "pandas"}),
        (["plan", "gpus=2"], {"torch", "pandas"}),
        (["status", SAMPLE], {"torch", "pandas", "hydra"}),
        (["report", SAMPLE, "-o", "new/r.html"], {"torch", "hydra"}),
    ],
)
def test_the_login_node_stays_light(arguments, unwanted):
    program = [sys.executable, "-X", "importtime", "-m", "megasweep"]
    lines = megasweep(*arguments, program=program).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "megasweep.cli" in imported
    assert not imported & unwanted
