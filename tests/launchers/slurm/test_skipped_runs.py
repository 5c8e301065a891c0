from megasweep.cli import main
from tests.cluster import HELD, queue
from tests.helpers import statuses

# On one H100, the weights and optimizer of this model alone take over 100 GiB.
SWEEP = [*HELD, "model=gpt_tiny,llama3_8b", "parity=false", "launcher.timeout_min=60", "out=o"]


def test_what_does_not_fit_is_neither_submitted_nor_counted_in_the_cost(capsys):
    def outcomes():
        return [run["status"] for run in statuses("o")]

    assert main(["run", *SWEEP, "launcher.dry_run=true"]) == 0
    text = capsys.readouterr().out
    assert "1 skipped" in text
    assert "at most 3.0 GPU-hours" in text
    assert "steps alone are predicted to take" in text
    assert "llama3_8b" not in text
    assert main(["run", *SWEEP]) == 0
    assert outcomes() == ["pending", "skipped"]
    assert len(queue()) == 2  # with the report's job
    for switch in ("false", "true"):  # once it is queued, it stays
        assert main(["run", *SWEEP, f"skip_oversized={switch}"]) == 0
        assert outcomes() == ["pending", "pending"]
    assert main(["cancel", "o"]) == 0
    assert main(["run", *SWEEP]) == 0
    assert outcomes() == ["pending", "skipped"]
