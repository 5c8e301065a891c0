import shutil
import sys
from pathlib import Path

import pytest

from megasweep.cli import main
from tests.helpers import ROOT, megasweep


@pytest.fixture
def own():
    return Path(shutil.copytree(ROOT / "examples/sorting", "own"))


def planned(*overrides, expect=0):
    sweep = ["--config-dir=own", "workload=sorting", "hardware=cpu"]
    return megasweep("plan", *sweep, *overrides, "--json", expect=expect)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_an_edit_to_the_ranks_code_makes_a_new_run(own):
    before = planned().stdout
    assert planned().stdout == before
    edit(own / "sorting_rank.py", "calls=30", "calls=31")
    assert planned().stdout != before


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("sorting_rank.py", "def main", "def mein", "sorting_rank.py has no main"),
        ("sorting.py", "sorting_rank:", "sorting_rank.py:", "Name its module, not a file"),
        ("sorting.py", "def program", "def programme", "needs a `program` method"),
        ("sorting.py", "from typing", "from typo", "No module named 'typo'"),
        ("workload/sorting.yaml", "builtin", "bubble", "workload.method"),
        ("workload/sorting.yaml", "size", "sise", "Unknown key workload.sise"),
    ],
)
def test_a_mistake_in_a_workload_is_named(own, file, old, new, said):
    edit(own / file, old, new)
    assert said in planned(expect=2).stderr


@pytest.fixture
def planned_here(own, capsys):
    sys.modules.pop("sorting", None)  # another test may have imported the example itself

    def with_change(old, new):
        edit(own / "sorting.py", old, new)
        sweep = ["--config-dir=own", "workload=sorting", "hardware=cpu", "workload.size=1,2"]
        return main(["plan", *sweep, "gpus=1"]), "".join(capsys.readouterr())

    yield with_change
    sys.modules.pop("sorting", None)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('["workload.method"]', '"workload.method"', "should return a list of strings"),
        ('["workload.method"]', '["method"]', "Did you mean workload.method?"),
        ("def variants(self):", "variants = []\n    def other(self):", "should be a method"),
        ("settings.train.seed", "settings.seed", "sorting.py, line 22)"),
        ("self.size < 2", "self.sise < 2", "Sorting.rejections raised AttributeError"),
        ("return Program", "Program", "returned None, and should return a megasweep.Program"),
        ('entry="sorting_rank:main"', 'command="sort -n"', "It should be a list"),
        ("is_timed=True", 'patterns={"los": "(.)"}', "los cannot be read"),
        ("@dataclass", "# ", "needs @dataclass"),
        ("size: int", 'size: "Count"', "is not fully defined"),
    ],
)
def test_a_mistake_in_the_class_is_named(planned_here, old, new, said):
    code, output = planned_here(old, new)
    assert (code, said in output) == (2, True), output


def test_one_reason_may_be_returned(planned_here):
    code, output = planned_here("yield", "return")
    assert (code, "size=1 leaves nothing to sort" in output) == (0, True)


@pytest.mark.parametrize("command", ["explain", "export", "tune"])
def test_megatrons_own_commands_say_so(command, capsys):
    assert main([command, "workload=t5_encoder", "hardware=h100", "gpus=1"]) == 2
    assert "works only with workload=megatron" in capsys.readouterr().err
