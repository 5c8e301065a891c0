import shutil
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


@pytest.mark.parametrize("command", ["explain", "export", "tune"])
def test_megatrons_own_commands_say_so(command, capsys):
    assert main([command, "workload=t5_encoder", "hardware=h100", "gpus=1"]) == 2
    assert "works only with workload=megatron" in capsys.readouterr().err
