import re
from html.parser import HTMLParser

import pytest

import megasweep
from megasweep.analysis.comparison import compare
from megasweep.analysis.report import write_report
from megasweep.sweeps.attempts import Record, Status, new_attempt
from megasweep.sweeps.folder import SweepFolder
from megasweep.sweeps.plan import plan
from tests.helpers import iteration_line, write

HOSTILE = "<script>alert(1)<script> $\\bad{$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def sweep(root, *overrides, fails=lambda run: False):
    """A folder in which tp costs 50 ms and 0.01 of loss a rank, and the seed shifts the loss."""
    planned = plan(["hardware=h100", *overrides])
    folder = SweepFolder(root)
    for run in folder.add(planned.manifest).runs:
        attempt = new_attempt(folder.home(run))
        loss = run.settings["train.seed"] + run.tp / 100
        ms = 1 if fails(run) else 50 * run.tp + run.dp
        attempt.log.write_text("".join(iteration_line(n, loss, ms) for n in range(1, 5)))
        failure = Record(status=Status.OOM, cause=HOSTILE)
        attempt.write(failure if fails(run) else Record(status=Status.COMPLETED))
    return megasweep.load(root)


def page(results, tmp_path):
    write_report(results, tmp_path / "report.html", "title")
    return Page((tmp_path / "report.html").read_text())


def test_only_completed_runs_are_ranked_and_can_be_the_reference(tmp_path):
    results = sweep(
        tmp_path, "gpus=4", "parallel.pp=1", "train.seed=1", fails=lambda run: run.tp == 1
    )
    (group,) = compare(results)
    assert [run.row["tp"] for run in group.ranking] == [2, 4]
    assert [run.row["tp"] for run in group.references] == [2]
    assert group.ranking[1].differences.tolist() == pytest.approx([0.02] * 4)


def test_each_seed_has_its_own_reference(tmp_path):
    (group,) = compare(
        sweep(tmp_path, "gpus=2", "train.seed=1,2", "fp8=hybrid,none", "impl=te,local")
    )
    assert [run.row["name"] for run in group.references] == [
        f"gpt_tiny_dp2_tp1_pp1_bf16_local_seed-{seed}" for seed in (1, 2)
    ]
    assert max(group.largest_gaps.values()) == pytest.approx(0.01)
    assert group.caveats == []


def test_different_work_is_never_ranked_together(tmp_path):
    groups = compare(sweep(tmp_path, "train.global_batch_size=8,16", "train.micro_batch_size=1,2"))
    assert [(g.differs_by, len(g.ranking)) for g in groups] == [
        ({"train.global_batch_size": 8}, 2),
        ({"train.global_batch_size": 16}, 2),
    ]


def test_flags_that_change_the_model_or_its_training_are_kept_apart(tmp_path):
    flags = ["num_experts=2,4", "optimizer=adam,sgd", "use_distributed_optimizer=true,false"]
    groups = compare(sweep(tmp_path, *(f"+megatron.args.{flag}" for flag in flags)))
    assert [(len(group.ranking), len(group.references)) for group in groups] == [(4, 2), (4, 2)]


def test_the_report_says_when_curves_cannot_match(tmp_path):
    text = page(
        sweep(tmp_path, "gpus=2", "parity=false", "train.hidden_dropout=0.1"), tmp_path
    ).text
    assert "same weights" in text
    assert "dropout is on" in text


def test_the_report_has_every_part_and_needs_no_network(tmp_path):
    results = sweep(tmp_path, "gpus=8", "parallel.pp=1", fails=lambda run: run.tp == 4)
    report = page(results, tmp_path)
    assert (
        "Shortest step gpt_tiny_dp8_tp1_pp1_bf16_te 58.0 ms; the next takes 79.3% longer"
        in report.text
    )
    assert "3.0e-02 in bf16_te" in report.text  # the steps that a failed run reached count
    assert "bf16_te: loss minus the reference's" in report.text
    assert "4 heads are not divisible by tp=8" in report.text
    assert f"oom {HOSTILE} {results.runs['source'].iloc[2]}" in report.text
    assert (report.tags.count("caption"), report.tags.count("svg")) == (3, 1)
    assert "script" not in report.tags
    assert "CPU" not in report.text
    assert all(link.startswith(("#", "data:")) for link in report.links)
    assert not re.search(r"https?:|@import", (tmp_path / "report.html").read_text())


def test_a_logs_name_stays_text_in_tables_and_plots(tmp_path):
    log = write(tmp_path / f"{HOSTILE}.log", iteration_line(4, 1.0))
    report = page(megasweep.load(log), tmp_path)
    assert "script" not in report.tags
    assert HOSTILE in report.text


def test_a_sweep_that_has_not_started_has_a_report(tmp_path):
    planned = plan(["hardware=cpu"])
    SweepFolder(tmp_path).add(planned.manifest)
    results = megasweep.load(tmp_path)
    assert results.steps.empty
    assert "1 run: 1 pending" in page(results, tmp_path).text
