"""How a launch ended, and the line that shows why."""

import re
from dataclasses import dataclass

from megasweep.analysis.megatron_log import Launch
from megasweep.sweeps.attempts import Status

# In order of precedence. Each can be followed by errors of the later kinds on other ranks.
_CAUSES = {
    Status.OOM: re.compile(
        r"out of memory|can't allocate memory|\bMemoryError|bad_alloc|oom.kill", re.I
    ),
    Status.NAN: re.compile(r"found (NaN|Inf)|Unexpected result (nan|-?inf)"),
    Status.BAD_ARGS: re.compile(r": error: (unrecognized|argument|the following argu|ambiguous)"),
    Status.TIMEOUT: re.compile(r"CANCELLED AT .* DUE TO TIME LIMIT"),
    Status.NODE_FAILURE: re.compile(r"DUE TO NODE FAILURE|error: Node failure on"),
    Status.PREEMPTED: re.compile(r"CANCELLED AT .* DUE TO (PREEMPTION|JOB REQUEUE)"),
}
_COMMUNICATION = re.compile(
    r"NCCL|Watchdog caught|Dist(Backend|Network|Store)Error|Connection (closed|reset) by|gloo/"
)
_FROM_LAUNCHER = re.compile(r"megasweep: rank |ChildFailedError|^(srun|slurmstepd\S*): ")
_KILLED = re.compile(r"megasweep: rank \d+ was killed")
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Outcome:
    status: Status
    cause: str | None = None


def judge(launch: Launch, exit_code: int | None = None) -> Outcome:
    """An exit code of 0 proves little: Megatron also ends that way early, and after a NaN."""
    if nan := next((step for step in launch.steps if step.is_nan), None):
        return Outcome(Status.NAN, f"the loss is NaN at iteration {nan.iteration}")
    if not exit_code and _reached_the_end(launch):
        return Outcome(Status.COMPLETED)
    if exit_code != 0 and (failure := _failure(launch)):
        return failure
    if exit_code:
        return Outcome(Status.FAILED, f"it exited with {exit_code} and gave no reason")
    if launch.steps:
        cause = f"it stopped at iteration {launch.last_iteration} of {launch.train_iters}"
        return Outcome(Status.TRUNCATED, cause)
    return Outcome(Status.TRUNCATED, "it stopped before its first iteration")


def _reached_the_end(launch: Launch) -> bool:
    """A run that resumes from its last checkpoint has no step left to log."""
    total = launch.train_iters or launch.arguments.get("train_iters", "")
    reached = launch.last_iteration or launch.resumed_at
    return str(total).isdecimal() and reached >= max(int(total), 1)


def _failure(launch: Launch) -> Outcome | None:
    for status, pattern in _CAUSES.items():
        if line := next(filter(pattern.search, launch.errors), None):
            return _because(status, line)
    own = [line for line in launch.errors if not _FROM_LAUNCHER.search(line)]
    if line := next((line for line in own if not _COMMUNICATION.search(line)), None):
        # Megatron dumps its arguments only once they have passed its validation.
        in_validation = launch.trainer and not launch.arguments
        refused = in_validation and re.search(r"(Assertion|Value)Error", line)
        return _because(Status.BAD_ARGS if refused else Status.FAILED, line)
    if line := next(filter(_KILLED.search, launch.errors), None):
        return _because(Status.FAILED, line)
    if own:
        return _because(Status.NCCL if "nccl" in own[0].lower() else Status.FAILED, own[0])
    if not launch.errors:
        return None
    cancelled = "CANCELLED AT" in launch.errors[0]
    return _because(Status.CANCELLED if cancelled else Status.FAILED, launch.errors[0])


def only_lost_contact(outcome: Outcome) -> bool:
    """Whether no rank gave a cause of its own, as when a node dies."""
    symptom = _COMMUNICATION.search(outcome.cause or "")
    return outcome.status in (Status.NCCL, Status.FAILED) and symptom is not None


def _because(status: Status, line: str) -> Outcome:
    line = re.sub(r"^(\[rank\d+\]: |megasweep: |\S+: error: |/\S+/(?=\w+: ))", "", line)
    return Outcome(status, line if len(line) <= _LONGEST_CAUSE else line[:_LONGEST_CAUSE] + "...")
