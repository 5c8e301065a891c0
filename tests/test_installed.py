"""The package as users get it, in a folder that has a `conf/` and an `analysis.py` of its own."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from megasweep import load
from tests.helpers import ECHOED_LOSS, ROOT, losses, megasweep, write

OF_EXTRAS = ("torch", "megatron", "transformer", "tensorboard", "wandb", "mlflow", "optuna")
API_USER = """
import importlib.util, sys, megasweep
assert importlib.util.find_spec("torch") is None and megasweep.__file__.startswith(sys.prefix)
planned = megasweep.plan("model=llama3_8b", "hardware=h100", "gpus=8", "train.tokens=1e12")
results = megasweep.run(*sys.argv[1:], "+workload.params.loss=2,3")
print(planned.runs["pred_days"].gt(1).all(), results.runs["final_loss"].tolist())
"""


@pytest.fixture(autouse=True)
def unrelated_project(tmp_path):
    for module in (
        "analysis.py",
        "conf/__init__.py",
        "sweeps.py",
        "numpy.py",
        "megatron/__init__.py",
    ):
        write(tmp_path / module, "raise SystemExit('imported from the wrong folder')")
    write(tmp_path / "conf/config.yaml", "not: [ours")


def install(requirement, folder, *, without=()):
    """Into a new environment that borrows our dependencies, but not our editable install."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-P", "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", requirement], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = Path(sysconfig.get_path("purelib"))
    if without:
        kept = [path for path in borrowed.iterdir() if not path.name.startswith(without)]
        (borrowed := folder / "borrowed").mkdir()
        for path in kept:
            (borrowed / path.name).symlink_to(path)
    write(packages / "borrowed.pth", str(borrowed))
    where = [folder / "bin/python", "-Pc", "import megasweep.sweeps as s; print(s.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(packages))
    assert not {"analysis", "conf", "sweeps", "launchers"} & {p.name for p in packages.iterdir()}
    return [folder / "bin/megasweep"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    build = tmp_path_factory.mktemp("build")
    subprocess.run([sys.executable, "-Pm", "build", "--outdir", build, ROOT], check=True, cwd=build)
    return next(build.glob("*.whl"))


@pytest.mark.slow
def test_the_api_runs_from_the_wheel_without_torch(wheel):
    (command,) = install(wheel, wheel.parent / "light", without=OF_EXTRAS)
    python = [command.with_name("python"), "-Pc", API_USER]
    assert megasweep(*ECHOED_LOSS, program=python).stdout.endswith("True [2.0, 3.0]\n")


@pytest.mark.training
def test_the_demo_runs_from_the_wheel(tmp_path, wheel):
    program = install(wheel, wheel.parent / "env")
    assert megasweep("demo", program=program).stdout.endswith(
        f"{tmp_path}/outputs/demo/report.html\n"
    )
    curves = losses(load("outputs/demo"))
    gaps = curves.sub(curves["gpt_tiny_dp1_tp1_pp1_fp32_local"], axis=0).abs().max(skipna=False)
    assert gaps.filter(regex="fp32_(local|te)$").le(1e-5).tolist() == [True] * 10
    assert gaps.filter(like="fp32_te_fp8-hybrid").between(1e-5, 0.02).tolist() == [True] * 5
    assert gaps.filter(like="bf16").between(1e-5, 0.02).tolist() == [True] * 2
    assert curves.filter(like="bf16").diff(axis=1).abs().max(axis=None) > 1e-4  # FP8 did something
    report = (tmp_path / "outputs/demo/report.html").read_text()
    assert "FP8 there is emulated" in report
    assert "stand-in" in report


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")
def test_it_installs_from_a_git_url(tmp_path_factory):
    program = install(f"git+{ROOT.as_uri()}", tmp_path_factory.mktemp("git") / "env")
    plan = megasweep("plan", "sweep=demo_layouts,demo_precisions", "--json", program=program)
    assert len(json.loads(plan.stdout)["runs"]) == 7
    megasweep("report", ROOT / "tests/data/sweep-v1", "-o", "r.html", program=program)
