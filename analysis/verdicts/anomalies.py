"""What went wrong in a run, whatever its mean loss says."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from megasweep.analysis.comparing.configurations import Configuration
from megasweep.analysis.formats import count, signed_percent
from megasweep.analysis.runs.compared_run import STOPPED_FROM_OUTSIDE, ComparedRun
from megasweep.analysis.runs.timing import Ints
from megasweep.analysis.verdicts.pairs import PRINTED_GRAD_NORM, Pair
from megasweep.analysis.verdicts.records import Evidence, Ruling, TensorError, Verdict

_NOT_ITS_FAULT = ("completed", "pending", "pruned", *STOPPED_FROM_OUTSIDE)
# A GPU's kernels may add in any order, so copies that each rank updates alone can differ a little.
_GPU_COPIES_DIFFER_BY = 1e-3
_SPIKE_MARGINS, _SPIKE_DEVIATIONS = 4, 8
_DEVIATION_PER_MAD = 1.4826
_GRAD_NORM_FACTOR, _GRAD_NORM_SPIKE = 1.5, 10
_MOST_LISTED = 3


def skipped_runs(runs: list[ComparedRun]) -> dict[ComparedRun, str]:
    """Return the runs that were never launched, which take no part in a verdict, and why."""
    return {run: "it was predicted not to fit" for run in runs if run.was_skipped}


def faults(configuration: Configuration) -> list[str]:
    """Describe what fails the configuration, with or without a reference."""
    found = ((run, text) for run in configuration.runs for text in _faults(run))
    return [f"{run.name}: {text}" if len(configuration.runs) > 1 else text for run, text in found]


def faulty_runs(configuration: Configuration) -> tuple[ComparedRun, ...]:
    return tuple(run for run in configuration.runs if any(_faults(run)))


def untrained(configuration: Configuration) -> str | None:
    """Name the first run that did not train."""
    if not (runs := configuration.untrained):
        return None
    return f"{runs[0].name} did not train: it skipped all or nearly all of its steps."


def _faults(run: ComparedRun) -> Iterator[str]:
    if run.status not in _NOT_ITS_FAULT:
        yield f"It ended as {run.status}" + (f": {run.cause}" if run.cause else ".")
    elif len(run.curve.diverged):
        yield f"The loss is not finite at {_steps(run.curve.diverged)}."
    if bad := next((one for one in run.validations if not math.isfinite(one.loss)), None):
        when = "" if bad.iteration is None else f" at step {bad.iteration}"
        yield f"The {bad.split} loss is not finite{when}."
    if any(found.is_wrong for found in unequal_copies(run)):
        yield _audit_text(run)
    yield from (_check_text(check) for check in run.checks or () if not check["passed"])


def judge_output(subject: Configuration) -> Ruling:
    """Judge a configuration that has no loss by the checks that it made of its own output."""
    checks = [check for run in subject.runs for check in run.checks or ()]
    differences = [check["difference"] for check in checks if check["difference"] is not None]
    evidence = Evidence(
        method="own_check" if checks else None, largest_difference=max(differences, default=None)
    )
    if found := faults(subject):
        notes, blamed = tuple(found[1:]), faulty_runs(subject)
        return Ruling(Verdict.FAIL, found[0], evidence, notes=notes, blamed=blamed)
    if unfinished := [run for run in subject.runs if not run.completed]:
        message = f"{unfinished[0].name} has not completed: it is {unfinished[0].status}."
        return Ruling(Verdict.INCONCLUSIVE, message, evidence, "Run it again, or wait for it.")
    if not all(run.checks for run in subject.runs):
        message = "It completed, but it logged no loss and made no check of its output."
        remedy = "Have it check its output, or give workload.patterns.loss for a command."
        return Ruling(Verdict.INCONCLUSIVE, message, evidence, remedy)
    first, *others = map(_check_text, subject.first.checks or ())
    return Ruling(Verdict.PASS, first, evidence, notes=tuple(others))


def _check_text(check: dict[str, Any]) -> str:
    outcome = "passed" if check["passed"] else "failed"
    return f"Its check of {check['name']} {outcome}: {check['message'].rstrip('.')}."


def _unequal(run: ComparedRun) -> list[dict[str, Any]]:
    return list((run.audit or {}).get("unequal", []))


def unequal_copies(run: ComparedRun) -> Iterator[TensorError]:
    """Copies whose gradients are reduced get the very same update, on any device."""
    for found in _unequal(run):
        name, kind = found["tensor"], "leftover" if found["across"] == "steps" else "copies"
        is_reduced = found["across"] != "tp" or (run.axes["sp"] and "embedding" not in name)
        allowed = 0 if run.device == "cpu" or is_reduced else _GPU_COPIES_DIFFER_BY
        yield TensorError(name, kind, found["difference"], allowed)


def _audit_text(run: ComparedRun) -> str:
    audit = run.audit or {}
    worst, others = audit["unequal"][0], audit["count"] - 1
    stage = f" on pipeline stage {worst['stage']}" if (run.pp or 1) > 1 else ""
    if worst["across"] == "steps":
        return f"The gradient of {worst['tensor']}{stage} is not zeroed between steps."
    is_stale = worst["across"] == "optimizer"
    between = (
        "between the model and the optimizer" if is_stale else f"across {worst['across']} ranks"
    )
    return (
        f"The copies of {worst['tensor']}{stage} differ {between}, by "
        f"{worst['difference']:.2g} of its norm"
        + (f", as do those of {count(others, 'other tensor')}." if others else ".")
    )


def remarks(pair: Pair) -> Iterator[str]:
    """Describe what is worth knowing, but is no reason to withhold a pass."""
    if len(both := np.intersect1d(pair.run.curve.skipped, pair.reference.curve.skipped)):
        yield f"Both runs skipped {_steps(both)}."
    if (first := pair.iterations[0]) > 2 * max(side.curve.spacing for side in pair.sides):
        yield f"The comparison starts at step {first}."
    if _unequal(pair.run) and not any(found.is_wrong for found in unequal_copies(pair.run)):
        yield f"{_audit_text(pair.run)} A GPU's rounding can do that."


def obstacles(pair: Pair, margin: float) -> Iterator[str]:
    """Describe what prevents a pass, although it is not enough to fail the run."""
    for side, other in (pair.sides, pair.sides[::-1]):
        if not side.completed:
            yield f"{side.name} has not completed: it is {side.status}."
        if len(skipped := np.setdiff1d(side.curve.skipped, other.curve.skipped)):
            yield f"{side.name} skipped {_steps(skipped)}, and the other run did not."
        if len(side.curve.not_finite):
            yield f"{side.name} had a NaN at {_steps(side.curve.not_finite)}."
        if side.differs_from_plan:
            yield f"{side.name} did not run as planned: {side.differs_from_plan}."
        yield from _wild_gradients(side, other)
    if len(pair.run.curve.skipped) > len(pair.iterations):
        yield f"{pair.run.name} skipped most of its steps."
    yield from _missing_steps(pair)
    yield from _spikes(pair, margin)


def _wild_gradients(run: ComparedRun, other: ComparedRun) -> Iterator[str]:
    """Find gradient norms that are not finite, or far above the other run's."""
    # A norm that was printed as NaN reads like a missing one, so other steps tell them apart.
    ours, theirs = run.curve, other.curve
    is_printed = np.isfinite(ours.grad_norm).any() or (
        run.dialect == other.dialect and np.isfinite(theirs.grad_norm).any()
    )
    lost = ~np.isfinite(ours.grad_norm) if is_printed else np.isinf(ours.grad_norm)
    steps = np.setdiff1d(ours.iteration[lost & np.isfinite(ours.loss)], ours.skipped)
    if len(steps) and run.dialect != "golden":
        yield f"{run.name} has no finite gradient norm at {_steps(steps)}."
    # Delayed scaling has no scale yet at the first step.
    shared, here, there = np.intersect1d(ours.iteration, theirs.iteration, return_indices=True)
    limits = _GRAD_NORM_SPIKE * (theirs.grad_norm[there] + PRINTED_GRAD_NORM)
    if len(steps := shared[(ours.grad_norm[here] > limits) & (shared > 1)]):
        yield f"{run.name} has a spike in its gradient norm at {_steps(steps)}."


def _missing_steps(pair: Pair) -> Iterator[str]:
    curves = [side.curve for side in pair.sides]
    first, last = min(c.iteration[0] for c in curves), max(c.iteration[-1] for c in curves)
    spacing = max(*(curve.spacing for curve in curves), *(s.averages_over for s in pair.sides))
    accounted = np.unique(np.concatenate([pair.iterations, *(curve.skipped for curve in curves)]))
    edges = np.concatenate([[first - 1], accounted, [last + 1]])
    holes = [(edges[n] + 1, edges[n + 1] - 1) for n in np.flatnonzero(np.diff(edges) > spacing)]
    if holes:
        spans = ", ".join(f"{a}" if a == b else f"{a} to {b}" for a, b in holes[:_MOST_LISTED])
        more = " and more" * (len(holes) > _MOST_LISTED)
        yield f"{pair.run.name} or its reference is missing steps: {spans}{more}."


def _spikes(pair: Pair, margin: float) -> Iterator[str]:
    """Find a spike in the gap. One that both runs have cancels out there."""
    settled = pair.gaps[len(pair.gaps) // 2 :]
    usual = np.median(settled)
    deviation = _DEVIATION_PER_MAD * np.median(np.abs(settled - usual))
    # A gap between 0 and the usual one is no spike, since a growing gap starts at 0.
    beyond = np.abs(pair.gaps - np.clip(pair.gaps, min(usual, 0), max(usual, 0)))
    index = int(beyond.argmax())
    if beyond[index] > max(_SPIKE_MARGINS * margin, _SPIKE_DEVIATIONS * deviation):
        gap, step = signed_percent(pair.gaps[index]), pair.iterations[index]
        yield f"{pair.run.name} has a spike: its gap is {gap} at step {step}."


def scaled_gradients(pairs: list[Pair]) -> str | None:
    """Find a constant factor in the gradients, which Adam and clipping hide from the loss."""
    factors = []
    for ours, theirs in (pair.grad_norms for pair in pairs):
        known = np.isfinite(ours) & np.isfinite(theirs) & (theirs > 0)
        if known.sum() <= _MOST_LISTED:
            return None
        factors.append(float(np.median(ours[known] / theirs[known])))
    if min(factors) > _GRAD_NORM_FACTOR or max(factors) < 1 / _GRAD_NORM_FACTOR:
        return f"The gradient norm is typically {np.median(factors):.2f} times the reference's."
    return None


def _steps(iterations: Ints) -> str:
    if len(iterations) == 1:
        return f"step {iterations[0]}"
    return f"{len(iterations):,} steps from {iterations[0]} to {iterations[-1]}"
