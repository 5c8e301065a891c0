"""How a run's status reads in words, and what to try about it."""

from collections.abc import Iterator

from megasweep.analysis.comparing.axes import choices_of
from megasweep.analysis.formats import plain
from megasweep.analysis.runs.compared_run import ComparedRun
from megasweep.analysis.summary.decisions import Decision
from megasweep.sweeps.spec.layout import MESH_AXES, config_key
from megasweep.sweeps.store.attempts import OUT_OF_HOST_MEMORY, lacked_host_memory

_WORDS = {
    "oom": "out of memory",
    "bad_args": "bad arguments",
    "node_failure": "node failure",
    "nccl": "NCCL error",
    "nan": "NaN",
}
_MOST_CHANGES = 3
_AGAIN = "Run the sweep's command again, which launches only what has not finished."
# For each status, its cause where none was recorded, and what to try.
_ABOUT = {
    "nan": (
        "The loss or a gradient was not finite.",
        "If other layouts train, run `megasweep diagnose` on this one. If none does, lower "
        "train.lr, lengthen train.lr_warmup_iters, or use dtype=bf16 without FP8.",
    ),
    "diverged": (
        "Its loss blew up.",
        "If other layouts train, run `megasweep diagnose` on this one. Otherwise lower train.lr, "
        "or lengthen train.lr_warmup_iters. launcher.stop_diverged=false lets it run on.",
    ),
    "pruned": (
        "It was clearly behind its rivals.",
        "The sweep's command with launcher.prune=false continues it from its checkpoint.",
    ),
    "bad_args": (
        "Megatron refused the arguments.",
        "Correct the flag that it names. `megasweep plan validate=true` checks without a GPU.",
    ),
    "nccl": (
        "A collective failed, and no rank said why.",
        "Run it again. If it recurs, add +env.NCCL_DEBUG=INFO, and see `megasweep doctor`.",
    ),
    "hung": (
        "It logged no step for too long.",
        "Run it again with +env.NCCL_DEBUG=INFO. If it was only slow, raise launcher.hang_min.",
    ),
    "timeout": ("It reached its time limit.", "Raise launcher.timeout_min, or train fewer steps."),
    "preempted": ("Slurm took its nodes.", f"{_AGAIN} Raise launcher.max_requeues to wait longer."),
    "node_failure": ("A node or a GPU failed.", f"{_AGAIN} launcher.exclude keeps it off a node."),
    "cancelled": ("It was stopped from outside.", _AGAIN),
    "truncated": (
        "Its log stops early, without an error.",
        "Look for a kill in the scheduler's or the kernel's log, or for the last rank's log.",
    ),
    "failed": ("It ended with an error.", "Read the log's first error, and rerun its command."),
    "skipped": ("It was predicted not to fit.", "skip_oversized=false launches it all the same."),
    "oom": ("It ran out of memory.", "Ask for more host memory, or use fewer data workers."),
}


def status_text(run: ComparedRun) -> str:
    if lacked_host_memory(run.status, run.cause):
        return OUT_OF_HOST_MEMORY
    return _WORDS.get(run.status, run.status)


def cause_text(run: ComparedRun) -> str | None:
    return run.cause or (_ABOUT[run.status][0] if run.status in _ABOUT else None)


def remedies_in(decision: Decision) -> Iterator[tuple[ComparedRun, str]]:
    is_any_short = any(run.did_not_fit for run in decision.contest.runs)
    fitting = {entry.name: _overrides(entry.run) for entry in decision.usable if is_any_short}
    for entry in decision.entries:
        runs = [run for run in entry.configuration.runs if run.status in _ABOUT]
        to_fit = _to_fit(entry.run, fitting) if any(run.did_not_fit for run in runs) else ""
        yield from ((run, to_fit if run.did_not_fit else _ABOUT[run.status][1]) for run in runs)


def _overrides(run: ComparedRun) -> set[str]:
    own = {k: v for k, v in choices_of(run).items() if k != "dp" and not k.startswith("fp8.")}
    return {f"{config_key(k) if k in MESH_AXES else k}={plain(v)}" for k, v in own.items()}


def _to_fit(run: ComparedRun, fitting: dict[str, set[str]]) -> str:
    """Point to the fastest of the nearest configurations that did fit."""
    given, own = _overrides(run), choices_of(run)
    changes = ((name, theirs - given) for name, theirs in fitting.items())
    nearest, changed = min(changes, key=lambda one: len(one[1]), default=("", set[str]()))
    if 0 < len(changed) <= _MOST_CHANGES:
        return f"With {' '.join(sorted(changed))} it fits: see {nearest}."
    savings = {
        "a smaller train.micro_batch_size": own.get("train.micro_batch_size") != 1,
        "parallel.distributed_optimizer=true": own.get("parallel.distributed_optimizer") is False
        and (run.axes["dp"] or 1) > 1,
        "parallel.sp=true": (run.tp or 1) > 1 and not run.axes["sp"],
        "parallel.recompute=full": own.get("parallel.recompute") != "full",
    }
    helpful = [text for text, helps in savings.items() if helps and run.work is None]
    return f"Try {''.join(f'{text}, ' for text in helpful)}a larger tp or pp, or more GPUs."
