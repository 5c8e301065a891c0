"""examples/learning_rate.ipynb, in a real kernel and with real Megatron."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

import megasweep
from tests.helpers import ROOT


@pytest.mark.training
def test_the_notebook_plans_runs_and_plots(tmp_path):
    notebook = nbformat.read(ROOT / "examples/learning_rate.ipynb", as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output.get("data", {}) for output in outputs]
    plan, results = (data["text/html"] for data in shown if "<p>" in data.get("text/html", ""))
    assert "<th>pred_days</th>" in plan
    assert "<p>2 runs: 2 completed</p>" in results
    assert re.findall("<th>(train.lr|final_loss)</th>", results) == ["train.lr", "final_loss"]
    assert sum("image/png" in data for data in shown) == 1
    assert "\x1b" not in "".join(output.get("text", "") for output in outputs)
    losses = megasweep.load("outputs/learning_rate").runs.set_index("train.lr")["final_loss"]
    assert losses[1e-2] < losses[1e-3]
