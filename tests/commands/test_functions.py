"""`workload=function`, from the command line to the report."""

import json
import re

import pytest

import megasweep as api
from tests.helpers import ROOT, megasweep, write

pytestmark = pytest.mark.training
CODE = """
import sys, time

def numbers(n): return list(range(n))
def slow(items): time.sleep(0.02); return sum(items)
def quick(items): return sum(items)
def wrong(items): return -1
def raises(items): raise KeyError("no such item")
def is_sum(output, n):
    assert "torch" not in sys.modules
    return None if output == n * (n - 1) // 2 else f"{output} is not the sum"
"""


@pytest.fixture(scope="module")
def own_sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("functions")
    write(root / "mine.py", CODE)
    write(root / "needy.py", "import not_installed\n\ndef work(items): ...\n")
    functions = "mine:slow,mine:quick,mine:wrong,mine:raises,needy.py:work"
    code = [f"workload.function={functions}", "workload.inputs=mine:numbers"]
    rest = ["workload.check=mine:is_sum", "workload.params.n=10", "workload.calls=9", "out=out"]
    result = megasweep("run", "workload=function", "hardware=cpu", *code, *rest, cwd=root, expect=1)
    return root / "out", result.stdout


def test_functions_are_compared_and_a_wrong_one_earns_no_speedup(own_sweep):
    table = own_sweep[1].partition("speed-up over mine:slow")[2]
    assert re.search(r"^mine:quick .* [\d,.]+ to [\d,.]+ +faster$", table, re.MULTILINE)
    assert re.search(r"^mine:wrong +[\d.]+ +[\d.]+ +failed its check$", table, re.MULTILINE)
    assert re.search(r"^mine:raises +[\d.]+ +failed$", table, re.MULTILINE)


def test_a_failed_run_has_its_cause(own_sweep):
    runs = api.load(own_sweep[0]).runs.set_index("model")
    assert list(runs.status) == ["completed"] * 3 + ["failed"] * 2
    assert "no such item" in runs.cause["raises"]
    assert "not_installed is not installed" in runs.cause["work"]
    assert runs.step_ms_min["slow"] >= 20


def test_a_wrong_output_fails_check(own_sweep):
    assert "-1 is not the sum" in megasweep("check", own_sweep[0], expect=1).stdout


def test_the_rotary_index_example_gives_its_plot_and_its_speedups(tmp_path):
    example = ["--config-dir", ROOT / "examples/conf", "sweep=rope_index", "hardware=cpu"]
    few = ["workload.params.tokens=190,191,4096", "workload.calls=18", "out=out"]
    printed = megasweep("run", *example, *few).stdout
    rows = re.findall(r"^ *([\d,]+) +multimodal .* [\d.]+ to [\d.]+ ", printed, re.MULTILINE)
    assert rows == ["191", "4,096"]  # 191 is the least that holds the media
    verdicts = json.loads(megasweep("check", "out", "--json").stdout)
    assert [check["verdict"] for check in verdicts["checks"]] == ["pass"] * 5
    page = (tmp_path / "out/report.html").read_text()
    plot = page.partition('aria-label="Latency against tokens"')[2].partition("</figure>")[0]
    assert all(f">{text}</text>" in plot for text in ("text", "multimodal", "4,096"))
    table = page.partition('<table class="speedups">')[2].partition("</table>")[0]
    assert (
        len(re.findall(r"[\d.]+\N{MULTIPLICATION SIGN} <span[^>]*>\([\d.]+ to [\d.]+\)", table))
        == 2
    )
    assert "too few tokens to hold the media: path=multimodal, tokens=190" in page
