"""`assert_parity`, which gives the verdicts to a test suite."""

import os

from megasweep.analysis.comparing.groups import compared_runs
from megasweep.analysis.comparing.tolerances import Tolerances
from megasweep.analysis.runs.frames import load
from megasweep.analysis.verdicts.check import check_runs
from megasweep.analysis.verdicts.compare import compare_runs
from megasweep.analysis.verdicts.outputs import as_text
from megasweep.analysis.verdicts.records import Verdict
from megasweep.sweeps.errors import UsageError


def assert_parity(
    *paths: str | os.PathLike[str],
    reference: str | None = None,
    against: str | os.PathLike[str] | None = None,
    margin: float = Tolerances.margin,
    atol: float = Tolerances.atol,
    rtol: float = Tolerances.rtol,
    grad_rtol: float = Tolerances.grad_rtol,
) -> None:
    """Raise AssertionError unless the runs in `paths` pass `megasweep check`.

    With `against`, an older sweep, log or baseline, they must pass `megasweep compare` on loss.

    >>> megasweep.assert_parity("outputs/tonight", against="baseline.json")  # doctest: +SKIP
    """
    __tracebackhide__ = True
    if reference is not None and against is not None:
        raise UsageError("Give reference=, a run among the paths, or against=, but not both.")
    tolerances = Tolerances(margin=margin, atol=atol, rtol=rtol, grad_rtol=grad_rtol)
    runs = compared_runs(load(*paths))
    if against is None:
        judgement = check_runs(runs, tolerances, reference)
    else:
        judgement = compare_runs(compared_runs(load(against)), runs, tolerances, ["loss"])
    if judgement.verdict != Verdict.PASS:
        heading = f"Parity is not shown: {judgement.tally}."
        raise AssertionError(f"{heading}\n{as_text(judgement, with_passes=False)}")
