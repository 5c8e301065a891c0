"""Decide from a sweep's attempts which failures follow a node, and which follow their run."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from megasweep.analysis.logs.outcomes import Outcome, is_bad_gpu, only_lost_contact
from megasweep.analysis.logs.reader import read_tail, tail
from megasweep.launchers.supervising.setup_errors import general_cause
from megasweep.sweeps.store.attempts import TRAINED, Attempt, Record, Status
from megasweep.sweeps.store.bad_nodes import BadNode
from megasweep.sweeps.store.disk import is_about_the_disk

EVERYWHERE = 3  # separate nodes, on which one error is no longer taken for a few bad ones
_ENOUGH_OF_ANY_CAUSE = 3
_BAD_OPTION = re.compile(r"unrecognized option|invalid option")
_FIRST_TO_FAIL = re.compile(r"srun: error: ([\w.-]+): tasks? [\d,-]+: (?!Terminated|Killed)")


def may_be_the_nodes(record: Record) -> bool:
    """Memory, NaNs and flags are the run's own. Slurm itself keeps jobs off a node that died."""
    cause = record.cause or ""
    if record.status == Status.NODE_FAILURE:
        return is_bad_gpu(cause)
    is_error = record.status in (Status.FAILED, Status.NCCL, Status.HUNG)
    return is_error and not (is_about_the_disk(cause) or _BAD_OPTION.search(cause))


@dataclass(frozen=True, kw_only=True, eq=False)
class Visit:
    """One attempt at a job, on Slurm's nodes."""

    job: str
    is_start: bool
    submission: int
    attempt: Attempt
    record: Record

    @cached_property
    def hosts(self) -> list[str]:
        return (self.record.hosts or "").split(",")

    @cached_property
    def suspects(self) -> frozenset[str]:
        """The nodes that can have caused its failure."""
        record = self.record
        if not record.command:  # it ended in the batch script, which only the first node runs
            return frozenset(self.hosts[:1])
        # A healthy node is often the first to give up on a silent one.
        is_symptom = only_lost_contact(Outcome(record.status, record.cause))
        if len(self.hosts) > 1 and record.status != Status.HUNG and not is_symptom:
            first = _FIRST_TO_FAIL.search(tail(self.attempt.log, 2**18))
            if first and first[1] in self.hosts:
                return frozenset([first[1]])
        return frozenset(self.hosts)

    @cached_property
    def has_worked(self) -> bool:
        if self.record.status == Status.RUNNING:
            return bool(read_tail(self.attempt.log).last_iteration)
        return self.record.status in TRAINED

    def vouches_during(self, failure: "Visit") -> bool:
        """Whether it shows that its nodes worked when `failure` happened, or since."""
        ours, theirs = self.record, failure.record
        is_since = not ours.ended_at or ours.ended_at >= (theirs.started_at or "")
        return (is_since or ours.slurm_job == theirs.slurm_job) and self.has_worked


def separate_places(failures: Iterable[Visit]) -> int:
    """Count the failures that have no suspect in common with an earlier one."""
    seen: set[str] = set()
    places = 0
    for failure in failures:
        places += seen.isdisjoint(failure.suspects)
        seen |= failure.suspects
    return places


def bad_nodes(visits: Sequence[Visit], readmitted: Mapping[str, str]) -> Iterator[BadNode]:
    """Yield the node that accounts for the most failures, and then likewise for the rest."""
    completed = {(v.job, v.submission) for v in visits if v.record.status in TRAINED}
    on_node: dict[str, list[Visit]] = {}
    for visit in visits:
        for node in visit.hosts:
            on_node.setdefault(node, []).append(visit)

    def is_cleared(node: str, failure: Visit) -> bool:
        if readmitted.get(node, "") > (failure.record.started_at or ""):
            return True
        is_one_gpu = failure.record.status == Status.NODE_FAILURE  # its other GPUs may well work
        return not is_one_gpu and any(v.vouches_during(failure) for v in reversed(on_node[node]))

    against: dict[str, list[Visit]] = {}
    for failure in _unexplained(visits, completed):
        for node in sorted(node for node in failure.suspects if not is_cleared(node, failure)):
            against.setdefault(node, []).append(failure)
    while against := {n: own for n, own in against.items() if _are_enough(own, bool(completed))}:
        worst = max(against.values(), key=len)
        retried = (f.job for f in worst if (f.job, f.submission) in completed)
        usual = Counter(general_cause(f.record) for f in worst).most_common(1)[0][0]
        yield BadNode(
            nodes=[node for node, own in against.items() if own == worst],
            cause=next(f.record.cause or "" for f in worst if general_cause(f.record) == usual),
            failed=list(dict.fromkeys(failure.job for failure in worst)),
            completed_elsewhere=list(dict.fromkeys(retried)),
            excluded=[],
        )
        counted = set(worst)
        against = {node: [f for f in own if f not in counted] for node, own in against.items()}


def _unexplained(visits: Sequence[Visit], completed: set[tuple[str, int]]) -> Iterator[Visit]:
    """Leave out an error that followed its job to other nodes, or that every node gives."""
    of_job: dict[tuple[str, str], list[Visit]] = {}
    of_submission: dict[tuple[int, str], list[Visit]] = {}
    failures = {v: general_cause(v.record) for v in visits if may_be_the_nodes(v.record)}
    for failure, cause in failures.items():
        of_job.setdefault((failure.job, cause), []).append(failure)
        of_submission.setdefault((failure.submission, cause), []).append(failure)
    working = {v.submission for v in visits if v.record.status in TRAINED}
    everywhere = {
        (submission, cause)
        for (submission, cause), alike in of_submission.items()
        if submission not in working and separate_places(alike) >= EVERYWHERE
    }
    for failure, cause in failures.items():
        has_followed = not common_suspects(of_job[failure.job, cause])
        is_own = has_followed and (failure.job, failure.submission) not in completed
        if not is_own and (failure.submission, cause) not in everywhere:
            yield failure


def common_suspects(failures: Iterable[Visit]) -> frozenset[str]:
    return frozenset.intersection(*(failure.suspects for failure in failures))


def _are_enough(failures: Sequence[Visit], has_any_completed: bool) -> bool:
    """One failure is as likely the run's, unless CUDA blames a GPU. A start has no second."""
    if any(f.is_start or f.record.status == Status.NODE_FAILURE for f in failures):
        return True
    if len({failure.job for failure in failures}) == 1 and not has_any_completed:
        return False
    causes = {general_cause(failure.record) for failure in failures}
    return len(causes) < len(failures) or len(failures) >= _ENOUGH_OF_ANY_CAUSE
