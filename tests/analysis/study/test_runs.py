import math
import re
from pathlib import Path

import numpy as np
import pytest

from megasweep.cli import main
from megasweep.sweeps.planning.plan import plan
from tests.analysis.study.ladders import studied
from tests.analysis.texts import DONE
from tests.analysis.verdicts.logs import TP2, curve, log
from tests.helpers import megasweep, real_text

SHAPE = {
    "ffn_hidden_size": 256,
    "padded_vocab_size": 256,
    "max_position_embeddings": 100,
    "global_batch_size": 8,
    "train_iters": 100,
    "eval_iters": 2,
    "untie_embeddings_and_output_weights": False,
}


def run(name, gap=0.0, *, validation=None, losses=None, end=DONE, **arguments):
    if validation:
        values = f"lm loss value: {validation:E} | lm loss PPL: 7.0"
        end += f" validation loss at iteration 100 on validation set | {values} | \n"
    losses = curve(gap) if losses is None else losses
    return log(f"logs/{name}.log", losses, end=end, **SHAPE | arguments)


def text_of(path):
    page = re.sub(r"<(script|style|svg)\b.*?</\1>", "", Path(path).read_text(), flags=re.DOTALL)
    return " ".join(re.sub(r"<[^>]+>", "", page).split())


@pytest.mark.slow
def test_logs_are_compared_on_their_validation_loss():
    for lr, gap, validation in ((1e-3, 0, 3.3), (2e-3, 0.01, 3.1), (4e-3, 0.02, 3.2)):
        run(f"lr{lr}", gap, validation=validation, lr=lr)
    (best,) = studied("logs")["best"]
    assert (best["lr"], best["loss"], best["measure"]) == (2e-3, 3.1, "validation loss")
    assert best["tokens"] == 100 * 8 * 100


@pytest.mark.slow
@pytest.mark.parametrize("other", [{}, {"validation": 3.0, "eval_iters": 20}])
def test_without_like_validations_one_lucky_step_does_not_decide(other):
    lucky = curve(0.01)
    lucky[-1] = 2.9
    run("steady", validation=3.3, lr=1e-3)
    run("lucky", losses=lucky, lr=2e-3, **other)
    (best,) = studied("logs")["best"]
    assert (best["lr"], best["measure"]) == (1e-3, "smoothed training loss")
    assert best["loss"] == pytest.approx(curve()[-10:].mean())


@pytest.mark.slow
def test_only_runs_of_equal_tokens_size_and_data_are_rivals():
    run("a", 0.02, lr=1e-3)
    run("b", 0.01, lr=2e-3)
    run("longer", losses=curve(steps=200), lr=4e-3, train_iters=200)
    run("wider", lr=8e-3, hidden_size=128)
    run("other_data", -0.5, lr=1.6e-2, data_path="['/data/code']")
    run("split", -0.001, lr=1e-3, **TP2)
    found = studied("logs")
    assert sorted(best["lr"] for best in found["best"]) == [2e-3, 4e-3, 8e-3, 1.6e-2]
    assert "2 series, whose losses are not comparable" in " ".join(found["notes"])


@pytest.mark.slow
def test_a_run_that_only_learned_slowly_has_not_diverged():
    run("good", lr=1e-3)
    run("large_batch", losses=np.linspace(8, 6, 100), lr=2e-3)
    assert studied("logs")["best"][0]["diverged"] == []


@pytest.mark.slow
def test_a_run_that_was_cut_short_is_never_the_best():
    run("whole", lr=1e-3)
    cut = run("cut", losses=curve(-0.3)[:60], end="", lr=2e-3)
    cut.write_text(cut.read_text().replace("/      60", "/     100"))
    assert [best["lr"] for best in studied("logs")["best"]] == [1e-3]


@pytest.mark.slow
def test_the_report_of_a_sweep_over_rates_leads_with_the_loss():
    for lr, gap in ((1e-3, 0.02), (3e-3, 0), (1e-2, 0.03)):
        run(f"lr{lr}", gap, lr=lr)
    run("lr3", losses=np.linspace(8, 227, 100), lr=3.0, ms=10.0)
    assert main(["report", "logs"]) == 0
    text = text_of("report.html")
    assert text.index("The best setting is lr=0.003") < text.index("1 setting diverged: lr=3")
    assert [word for word in ("Fastest", "fastest", "inconclusive") if word in text] == []


@pytest.mark.slow
def test_layouts_of_one_training_keep_their_verdict_and_their_race():
    for lr in (1e-3, 2e-3):
        run(f"whole{lr}", lr, lr=lr, data_parallel_size=2)
        run(f"split{lr}", lr + 0.2 * (lr == 2e-3), lr=lr, ms=50.0, **TP2)
    assert main(["report", "logs"]) == 0
    text = text_of("report.html")
    assert "The best setting is lr=0.001" in text
    assert "Which is fastest?" in text
    assert "1 fail" in text


@pytest.mark.slow
def test_a_sweep_over_layouts_has_no_study():
    run("whole")
    run("split", **TP2)
    assert main(["report", "logs"]) == 0
    assert "best setting" not in text_of("report.html")


@pytest.mark.training
def test_a_real_ladder_trains_on_text_and_ends_in_its_report():
    real_text()
    ladder = ["sweep=ladder_tiny", "data.path=text", "train.global_batch_size=16"]
    ladder += ["train.lr=1.5e-2,3", "validate=false", "out=ladder"]
    printed = megasweep("run", *ladder, expect=1).stdout
    assert "3 settings diverged: lr=3 at" in printed
    assert "3 settings diverged: lr=3 at" in text_of("ladder/report.html")

    from megasweep import load

    runs = load("ladder").runs
    lost = runs[runs["train.lr"] == 3]
    assert list(lost.status) == ["diverged"] * 3
    steps = {run.id: run.settings["train.train_iters"] for run in plan(ladder).manifest.runs}
    assert (lost.last_iteration < 0.8 * lost.run_id.map(steps)).all()

    best = studied("ladder")["best"]
    assert [(one["lr"], one["measure"]) for one in best] == [(1.5e-2, "validation loss")] * 3
    assert [one["tokens"] / one["params"] for one in best] == pytest.approx([2] * 3, rel=0.05)
    assert best[-1]["loss"] < best[0]["loss"] < 0.7 * math.log(256)
