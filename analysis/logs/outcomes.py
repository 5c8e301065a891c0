"""Decide how a launch ended, and find the line that shows why."""

import itertools
import re
from dataclasses import dataclass, replace

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.dialects.failures import NO_CHECKPOINT
from megasweep.analysis.logs.divergence import divergence, ended_blown_up, never_trained
from megasweep.analysis.logs.launch import Launch, Problem
from megasweep.sweeps.store.attempts import (
    OUT_OF_HOST_MEMORY,
    SLURM_OOM_CAUSE,
    SLURM_OOM_LINE,
    Status,
)

_HOST_ALLOCATION = re.compile(
    r"can't allocate memory|\bMemoryError|ArrayMemoryError|bad_alloc|Errno 12\]"
    r"|HOST_ALLOCATION_FAILED|Failed to CUDA host alloc|(?i:oom.kill)"
)
_DEVICE_ALLOCATION = re.compile(
    r"(?i:out.?of.?memory)|STATUS_ALLOC_FAILED|DEVICE_ALLOCATION_FAILED|ErrorMemoryAllocation"
    r"|Failed to CUDA [cm]alloc"
)
_ANY_MEMORY = (_DEVICE_ALLOCATION, _HOST_ALLOCATION, SLURM_OOM_LINE)
# The driver's Xid numbers go to the kernel's log, so these words are all that a job sees.
_BAD_GPU = (
    r"uncorrectable (ECC|NVLink) error|(ECC|N[Vv][Ll]ink)_?(?i:uncorrectable)|busy or unavailable"
    r"|GPU is lost|fallen off the bus"
)

# In order of precedence. Each can be followed by errors of the later kinds on other ranks.
_CAUSES = {
    Status.OOM: re.compile("|".join(words.pattern for words in _ANY_MEMORY)),
    Status.NAN: re.compile(
        r"found (NaN|Inf)|Unexpected result (tensor\(\[?)?-?(nan|inf)|loss scale already at minimum"
    ),
    Status.BAD_ARGS: re.compile(r": error: (unrecognized|argument|the following argu|ambiguous)"),
    Status.TIMEOUT: re.compile(r"CANCELLED AT .* DUE TO TIME LIMIT"),
    Status.NODE_FAILURE: re.compile(rf"DUE TO NODE FAILURE|error: Node failure on|{_BAD_GPU}"),
    Status.PREEMPTED: re.compile(r"CANCELLED AT .* DUE TO (PREEMPTION|JOB REQUEUE)"),
}
_COMMUNICATION = re.compile(
    r"[NRH]CCL|Watchdog caught|Dist(Backend|Network|Store)Error|Connection (closed|reset) by|gloo/"
    r"|nccl[A-Z]\w+(Error|, last error)"
)
_NCCLS_REASON = re.compile(r"^nccl\w+, last error: ")
_WATCHDOG_TIMEOUT = re.compile(r"Watchdog caught")
_CANCELLED = re.compile(
    r"CANCELLED AT (?!.*TASK FAILURE)|after receiving SIGTERM|KeyboardInterrupt"
    r"|SignalException: Process \d+ got signal"
)
_FROM_LAUNCHER = re.compile(
    r"megasweep: rank |ChildFailedError|^(srun|slurmstepd\S*): |CANCELLED AT |^mpirun noticed"
    r"|^failed \(exitcode|^exits with return code"
)
_FROM_SHELL = re.compile(r": command not found|: unrecognized option |^FATAL: |^ERROR  : ")
_KILLED = re.compile(
    r"megasweep: rank \d+ was killed|^mpirun noticed|exitcode: -(9|11)\b|return code = -(9|11)\b"
)
_RANK_IS_MISSING = re.compile(
    r"Dist(Network|Store)Error|Rendezvous|Socket Timeout|Connection (closed|reset|refused)"
    r"|Broken pipe|SignalException"
)
_REFUSAL = re.compile(r"(Assertion|Value|Runtime)Error")
_ABOUT_ARGUMENTS = re.compile(r"divisible by|multiple of|in validate_args|in __post_init__")
_IN_ENROOTS_LOG = r"error: pyxis:\s{2,}"
# The most specific comes first. A failed hook prints its reason on the line before Enroot's.
_START_FAILURES = [
    re.compile(pattern)
    for pattern in (
        r"error: pyxis:\s+\[ERROR\] (?!.* exited with return code)",
        rf"{_IN_ENROOTS_LOG}(?!\[)[\w/.-]+: ",
        r"error: pyxis:\s+\[ERROR\] ",
        r"error: execve\(\): ",
        r"error: pyxis: (?!child \d|printing |couldn't start|if the image|container start|\s)",
        r"error: pyxis: ",
        r"error: spank: ",
        r"^FATAL: .*\b(container|image)\b",
    )
]
_REGISTRY_AS_USER = re.compile(r"docker\.io/v2/([\w-]+\.[\w.:-]+)/(\S+)/manifests/(\S+)")
_LONGEST_CAUSE = 300


@dataclass(frozen=True)
class Outcome:
    status: Status
    cause: str | None = None
    evidence: str | None = None  # the log's lines, up to the cause


def judge(launch: Launch, exit_code: int | None = None) -> Outcome:
    """Decide the status. Megatron also exits with 0 after a NaN or an early stop."""
    if cause := divergence(launch.steps):
        return Outcome(Status.NAN, cause)
    if problem := next((p for p in launch.problems if p.message.startswith(NO_CHECKPOINT)), None):
        return _because(Status.FAILED, problem)
    if launch.pruned and not exit_code:
        return Outcome(Status.PRUNED, launch.pruned)
    if not exit_code and (_reached_the_end(launch) or (exit_code is None and launch.done)):
        return _judge_finished(launch, exit_code)
    if not exit_code and launch.has_returned and not launch.train_iters:
        return _judge_program(launch)
    if exit_code != 0 and (failure := _failure(launch)):
        return failure
    if exit_code:
        return Outcome(Status.FAILED, f"it exited with {exit_code} and gave no reason")
    if launch.steps:
        total = f" of {launch.train_iters}" if launch.train_iters else ""
        return Outcome(Status.TRUNCATED, f"it stopped at iteration {launch.last_iteration}{total}")
    if launch.has_trained:
        return Outcome(Status.TRUNCATED, "it has no step lines, which the last rank prints")
    return Outcome(Status.TRUNCATED, "it stopped before its first iteration")


def judge_log(launch: Launch) -> Outcome:
    """Decide the status of a launch that no supervisor watched."""
    outcome = judge(launch)
    is_own_end = outcome.status in (Status.COMPLETED, Status.TRUNCATED, Status.CANCELLED)
    cause = ended_blown_up(launch) if is_own_end else None
    return Outcome(Status.DIVERGED, cause) if cause else outcome


def _judge_program(launch: Launch) -> Outcome:
    """Judge a user's program that exited with 0. Only its command can say how far it should get."""
    if launch.unread:
        return Outcome(Status.FAILED, f"it ended well, but {launch.unread}")
    if launch.workload.get("is_timed") and not launch.steps:
        return Outcome(Status.FAILED, "it ended well, but never called timing.report")
    if launch.dialect == "patterns" and not (launch.steps or launch.validations):
        return Outcome(Status.FAILED, "it ended well, but no line matches workload.patterns")
    total, last = launch.workload.get("train_iters"), launch.last_iteration
    if isinstance(total, int) and last:
        # It may count from 0, and log only every so many steps.
        # The steps before its first line are no such gap, since it may have resumed.
        iterations = launch.steps["iteration"]
        logged = itertools.pairwise(iterations if len(iterations) > 1 else [0, last])
        if last + max(later - earlier for earlier, later in logged) < total:
            return Outcome(Status.TRUNCATED, f"it stopped at iteration {last} of {total}")
    return Outcome(Status.COMPLETED)


def _judge_finished(launch: Launch, exit_code: int | None) -> Outcome:
    """Judge a launch that reached its last iteration, which it may have done without training."""
    if cause := never_trained(launch.steps):
        return Outcome(Status.NAN, cause)
    only_loaded = not launch.steps and _reached_the_end(launch)
    failure = _failure(launch) if only_loaded and exit_code is None else None
    # Ranks that have finished often lose contact as they exit.
    if failure and not (launch.done and only_lost_contact(failure)):
        return failure
    return Outcome(Status.COMPLETED)


def _reached_the_end(launch: Launch) -> bool:
    """A run that resumes from its last checkpoint has no step left to log."""
    total = launch.train_iters or Arguments(launch.arguments).size("train_iters")
    return total is not None and (launch.last_iteration or launch.resumed_at) >= total


def _first(pattern: re.Pattern[str], problems: list[Problem]) -> Problem | None:
    return next((problem for problem in problems if pattern.search(problem.message)), None)


def _failure(launch: Launch) -> Outcome | None:
    problems = _without_handled(_without_helpers(_without_script_errors(launch)))
    for status, pattern in _CAUSES.items():
        if problem := _first(pattern, problems):
            is_memory = status == Status.OOM
            return _out_of_memory(problem, launch) if is_memory else _because(status, problem)
    possible_causes = _before_shutdown(problems)
    own = [p for p in problems if not _FROM_LAUNCHER.search(p.message)]
    for problem in possible_causes:
        if problem in own and not _COMMUNICATION.search(problem.message):
            return _because(
                Status.BAD_ARGS if _is_bad_argument(problem, launch) else Status.FAILED, problem
            )
    if problem := _start_failure(possible_causes) or _first(_KILLED, possible_causes):
        return _because(Status.FAILED, problem)
    if not problems:
        return None
    if _CANCELLED.search(problems[0].message):
        return _because(Status.CANCELLED, problems[0])
    first = _first(_NCCLS_REASON, possible_causes) or next(iter(own), problems[0])
    is_nccl = re.search(r"(?i)[nrh]ccl|Watchdog caught", first.message)
    return _because(Status.NCCL if is_nccl else Status.FAILED, first)


def _start_failure(problems: list[Problem]) -> Problem | None:
    """Pick the line that says why Slurm or a container could not start the trainer."""
    found = (_first(pattern, problems) for pattern in _START_FAILURES)
    if (problem := next(filter(None, found), None)) is None:
        return None
    message = " ".join(problem.message.split())
    if image := _REGISTRY_AS_USER.search(message):
        message += f". Enroot asked Docker Hub; write image={image[1]}#{image[2]}:{image[3]}"
    return problem._replace(message=message)


def _out_of_memory(problem: Problem, launch: Launch) -> Outcome:
    """Name the host's memory as the cause if it ran out on a GPU run, or at Slurm's limit."""
    outcome = _because(Status.OOM, problem)
    if SLURM_OOM_LINE.search(problem.message):
        return replace(outcome, cause=SLURM_OOM_CAUSE)
    is_on_cpu = (launch.trainer or launch.workload).get("device") == "cpu"
    if _HOST_ALLOCATION.search(problem.message) and not is_on_cpu:
        return replace(outcome, cause=f"{OUT_OF_HOST_MEMORY}: {outcome.cause}")
    return outcome


def _without_script_errors(launch: Launch) -> list[Problem]:
    """A job script's own errors count only if the trainer never got going."""
    others = [p for p in launch.problems if not _FROM_SHELL.search(p.message)]
    got_going = launch.arguments or any(not _FROM_LAUNCHER.search(p.message) for p in others)
    return others if got_going else launch.problems


def _without_helpers(problems: list[Problem]) -> list[Problem]:
    """An error from before the trainer's start counts only if the rest shows that a rank left."""
    others = [p for p in problems if not p.is_early or _FROM_LAUNCHER.search(p.message)]
    return problems if others and all(map(_only_shows_an_exit, others)) else others


def _only_shows_an_exit(problem: Problem) -> bool:
    if _FROM_LAUNCHER.search(problem.message):
        return not (_KILLED.search(problem.message) or _ends_all_ranks(problem))
    return _RANK_IS_MISSING.search(problem.message) is not None


def _without_handled(problems: list[Problem]) -> list[Problem]:
    """A chain's last exception is its cause, unless an earlier one says more."""
    last = (problem.message for problem in problems if not problem.was_handled)
    if all(_FROM_LAUNCHER.search(text) or _COMMUNICATION.search(text) for text in last):
        return problems
    telling = (*_CAUSES.values(), _CANCELLED, _WATCHDOG_TIMEOUT)
    return [p for p in problems if not p.was_handled or any(x.search(p.message) for x in telling)]


def _before_shutdown(problems: list[Problem]) -> list[Problem]:
    return list(itertools.takewhile(lambda problem: not _ends_all_ranks(problem), problems))


def in_likely_order(first: list[Problem], second: list[Problem]) -> list[Problem]:
    """Merge the problems in two files of one launch, with the possible causes first."""
    causes = _before_shutdown(first) + _before_shutdown(second)
    return causes + [problem for problem in first + second if problem not in causes]


def _ends_all_ranks(problem: Problem) -> bool:
    """Tell whether this stops the job, so that any later error is only a consequence."""
    if problem.message.startswith(("STEP ", "slurmstepd")) and "JOB " not in problem.message:
        return False  # srun's answer to one rank's failure, which may overtake its message
    return bool(_WATCHDOG_TIMEOUT.search(problem.message) or _CANCELLED.search(problem.message))


def _is_bad_argument(problem: Problem, launch: Launch) -> bool:
    # Megatron dumps its arguments only once they have passed its validation.
    in_validation = bool(launch.trainer) and not launch.arguments.get("hidden_size")
    by_assertion = in_validation and re.search(r"(Assertion|Value)Error", problem.message)
    by_words = _REFUSAL.search(problem.message) and _ABOUT_ARGUMENTS.search(problem.evidence)
    return not (launch.steps or launch.workload) and bool(by_assertion or by_words)


def is_training(launch: Launch) -> bool:
    """Tell whether the log shows a trainer, or a failure that is typical of a training job."""
    if launch.steps or launch.arguments or launch.trainer or launch.workload:
        return True
    if _start_failure(launch.problems):
        return True
    if launch.dialect:
        return launch.has_trained or bool(launch.problems)
    failure = _failure(launch)
    return failure is not None and failure.status not in (Status.FAILED, Status.BAD_ARGS)


def is_bad_gpu(cause: str) -> bool:
    return re.search(_BAD_GPU, cause) is not None


def only_lost_contact(outcome: Outcome) -> bool:
    """Tell whether the ranks reported only communication errors, as when a node dies."""
    symptom = _COMMUNICATION.search(outcome.cause or "")
    return outcome.status in (Status.NCCL, Status.FAILED) and symptom is not None


def _because(status: Status, problem: Problem) -> Outcome:
    line = re.sub(r"^(megasweep: |\S+: error: |/\S+/(?=\w+: ))", "", problem.message)
    cause = line if len(line) <= _LONGEST_CAUSE else line[:_LONGEST_CAUSE] + "..."
    return Outcome(status, cause, problem.evidence)
