"""Choose the runs that `validate=` puts to Megatron, and reject those that it refuses."""

import itertools
from collections.abc import Callable, Sequence

from megasweep.analysis.formats import count
from megasweep.launchers.validation.validator import Validator, why_not_askable
from megasweep.sweeps.planning.plan import Plan, Validation
from megasweep.sweeps.planning.skipping import final_stops, select
from megasweep.sweeps.spec.records import Job, Run
from megasweep.sweeps.store.folder import SweepFolder
from megasweep.sweeps.store.states import survey
from megasweep.terminal import say, warn

_SAMPLE = 400  # runs, which take about half a minute
_NAMES_SHOWN = 3


def validated(plan: Plan, *, by_default: bool = False) -> Plan:
    """Validate every run, whatever the folder holds. `auto` does so only if `by_default`."""
    if not plan.runs or not (by_default if plan.validate == "auto" else plan.validate):
        return plan
    with Validator(plan, warn) as validator:
        return plan.after(_validate_all_or_sample(plan, [*plan.starts, *plan.runs], validator))


def validated_for_launch(plan: Plan, validator: Validator) -> Plan:
    """Validate the runs that have neither completed nor been queued, and print the result."""
    if plan.validate is False:
        return plan
    folder, skip = SweepFolder(plan.out), plan.skip_oversized and plan.validate == "auto"
    found, final = survey(folder, plan.manifest), final_stops(plan.launcher)
    jobs = select(folder, plan.manifest, found, skip=skip, final=final).jobs
    validation = _validate_all_or_sample(plan, jobs, validator)
    describe(validation, say)
    return plan.after(validation)


def _validate_all_or_sample(plan: Plan, jobs: list[Job], validator: Validator) -> Validation:
    """With `auto`, a large grid is checked whole only if Megatron refuses some of a sample."""
    runs = [job for job in jobs if isinstance(job, Run) and not job.program]
    starts = [job for job in jobs if not isinstance(job, Run)]
    if plan.validate == "auto" and len(runs) > _SAMPLE:
        sample = _covering_sample(runs)
        validation = validator.validate(plan, sample, starts)
        if not validation.refused:
            passed = f"a sample of {_SAMPLE} has passed, and validate=true checks every run"
            why = passed if validation.asked else next(iter(validation.left_out))
            chosen = {run.id for run in sample}
            for run in (run for run in runs if run.id not in chosen):
                validation.left_out.setdefault(why_not_askable(run) or why, []).append(run)
            return validation
        warn(f"Megatron refuses some of a sample of {_SAMPLE} runs, so all are put to it.")
    return validator.validate(plan, runs, starts)


def _covering_sample(runs: list[Run]) -> list[Run]:
    """Return a random sample, in which runs with a value that no earlier one has come first."""
    seen: set[tuple[str, str]] = set()
    novel, others = list[Run](), list[Run]()
    for run in sorted(runs, key=lambda run: run.id):
        seed = run.argv.index("--seed")
        argv = run.argv[:seed] + run.argv[seed + 2 :]  # another seed is no other case
        values = {*itertools.pairwise(argv), *run.env.items()}
        values = {pair for pair in values if "/" not in "".join(pair)}  # each run has its own paths
        values |= {(run.hardware, str(run.gpus)), ("checkout", str(run.script or run.checkout))}
        (others if values <= seen else novel).append(run)
        seen |= values
    return [*novel, *others][:_SAMPLE]


def describe(validation: Validation, say: Callable[[str], None]) -> None:
    if asked := len(validation.asked):
        refused = sum(map(len, validation.refused.values()))
        say(f"Megatron validated {count(asked, 'run')}, and refused {refused or 'none'}.")
    for why, runs in validation.unchecked.items():
        say(f"{names_of(runs)} could not be checked in full on this machine: {why}")
    for why, runs in validation.left_out.items():
        say(f"Megatron did not validate {count(len(runs), 'run')}: {why.rstrip('.')}.")


def names_of(jobs: Sequence[Job]) -> str:
    more = len(jobs) - _NAMES_SHOWN
    return ", ".join(job.name for job in jobs[:_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
