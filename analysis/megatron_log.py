"""Read a Megatron-LM log into launches: arguments, steps, validation and memory."""

import json
import math
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

# Searched for anywhere in a line, because other ranks' text can be glued to either end.
_ITERATION = re.compile(r"(?:\[([\d-]{10} [\d:.]{8,15})\] )?iteration +(\d+)/ *(\d+) \|")
_FIELD = re.compile(r" ([^|:]{1,60}): +([-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|nan|inf|NAN|INF)) \|")
_VALIDATION = re.compile(
    r"validation loss at ([^|]{1,80})\| lm loss value: (\S+) \| lm loss PPL: (\S+) \|"
)
_RESUMED = re.compile(r"successfully loaded checkpoint from .* at iteration (\d+)")
_PEAK_MEMORY = re.compile(r"\| max allocated: (\d+(?:\.\d+)?)")
_ARGUMENT = re.compile(r"  (\w+) \.* (.*)")
_ARGUMENTS_BEGIN = "- arguments -"
_ARGUMENTS_END = "- end of arguments -"
_TRAINER = "megasweep: trainer "
_TAIL_BYTES = 2**14


@dataclass(kw_only=True)
class Step:
    iteration: int
    loss: float  # NaN where Megatron left it out, as it does for a skipped or NaN step
    step_ms: float
    grad_norm: float
    lr: float
    skipped: bool
    is_nan: bool
    stamp: str | None


@dataclass
class Launch:
    arguments: dict[str, str] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)  # megasweep's own line, if it is there
    steps: list[Step] = field(default_factory=list)
    train_iters: int | None = None
    resumed_at: int = 0  # the iteration of the checkpoint that it loaded
    val_loss: float = math.nan
    val_ppl: float = math.nan
    peak_memory_mb: float = math.nan
    errors: list[str] = field(default_factory=list)  # the lines that may explain a failure

    @property
    def versions(self) -> dict[str, str]:
        about_the_run = ("device", "emulated_recipe")
        return {k: str(v) for k, v in self.trainer.items() if v and k not in about_the_run}

    @property
    def last_iteration(self) -> int | None:
        return self.steps[-1].iteration if self.steps else None


_ERROR = re.compile(
    r"(Error|Exception)\b(:|$)|: error: |megasweep: rank "
    r"|CUDA error|NCCL (error|WARN)|Watchdog caught|CANCELLED AT"
    r"|: unrecognized option |\b(FATAL|ERROR  ): |: command not found"
)
_MOST_ERRORS = 200


def read_log(path: Path) -> list[Launch]:
    """One launch for each arguments dump in the file, and always at least one."""
    reader = _Reader()
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            reader.read(line.rstrip("\n"))
    for launch in reader.launches:
        _separate_second_step(launch)
    return reader.launches


def tail(path: Path, size: int = _TAIL_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def read_tail(path: Path, most_steps: int = 5) -> Launch:
    """The last few steps of a log, which may be long and still growing."""
    launch = Launch()
    for size in (_TAIL_BYTES, 64 * _TAIL_BYTES):  # tracebacks or evaluation may have buried them
        lines = [line for line in tail(path, size).splitlines() if "iteration " in line]
        for line in [line for line in lines if _ITERATION.search(line)][-most_steps:]:
            _read_progress(launch, line)
        if launch.steps:
            break
    _separate_second_step(launch)
    return launch


def logged_iteration(text: str) -> int | None:
    found = _ITERATION.findall(text)
    return int(found[-1][1]) if found else None


class _Reader:
    def __init__(self) -> None:
        self.launches = [Launch()]
        self._in_arguments = False

    def read(self, line: str) -> None:
        if _ARGUMENTS_BEGIN in line or line.startswith(_TRAINER):
            if self.launches[-1].arguments or self.launches[-1].steps:
                self.launches.append(Launch())
            self._in_arguments = _ARGUMENTS_BEGIN in line
        launch = self.launches[-1]
        if line.startswith(_TRAINER):
            launch.trainer = _json_object(line.removeprefix(_TRAINER))
        elif _ARGUMENTS_END in line:
            self._in_arguments = False
        elif self._in_arguments and (argument := _ARGUMENT.fullmatch(line)):
            launch.arguments[argument[1]] = argument[2].strip()
        else:
            _read_progress(launch, line)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan


def _read_progress(launch: Launch, line: str) -> None:
    if "iteration " in line and (head := _ITERATION.search(line)):
        _read_step(launch, head, dict(_FIELD.findall(line, head.end())))
    if "validation loss" in line and (found := _VALIDATION.search(line)) and "test" not in found[1]:
        launch.val_loss, launch.val_ppl = _number(found[2]), _number(found[3])
    if "loaded checkpoint" in line and (resumed := _RESUMED.search(line)):
        launch.resumed_at = int(resumed[1])
    for peak in map(float, _PEAK_MEMORY.findall(line)):
        if peak > 0 and not peak <= launch.peak_memory_mb:  # a CPU reads 0, which is unknown
            launch.peak_memory_mb = peak
    if len(launch.errors) < _MOST_ERRORS and _ERROR.search(line):
        launch.errors.append(re.sub(r"\x1b\[[\d;]*m", "", line).strip()[:1000])


def _read_step(launch: Launch, head: re.Match[str], fields: dict[str, str]) -> None:
    iteration = int(head[2])
    if "number of skipped iterations" not in fields or iteration == launch.last_iteration:
        return  # cut short, or printed twice
    loss = _number(fields.get("lm loss"))
    skipped = _number(fields["number of skipped iterations"]) > 0
    counted_as_nan = _number(fields.get("number of nan iterations")) > 0
    launch.train_iters = int(head[3])
    launch.steps.append(
        Step(
            iteration=iteration,
            loss=math.nan if skipped and loss == 0 else loss,  # no step advanced, so it prints 0
            step_ms=_number(fields.get("elapsed time per iteration (ms)")),
            grad_norm=_number(fields.get("grad norm")),
            lr=_number(fields.get("learning rate")),
            skipped=skipped,
            is_nan=counted_as_nan or (not skipped and not math.isfinite(loss)),
            stamp=head[1],
        )
    )


def _separate_second_step(launch: Launch) -> None:
    """From 0.16 to 0.19, the second line holds the mean of the first two steps. Undo that."""
    if len(launch.steps) < 2:
        return
    first, second = launch.steps[:2]
    if second.iteration != first.iteration + 1 or not _averages_second_step(launch, first, second):
        return
    second.step_ms = round(2 * second.step_ms - first.step_ms, 1)
    if not second.skipped:
        second.loss = 2 * second.loss - first.loss
    elif not first.skipped:
        second.loss = math.nan  # the line repeats the first step's loss


def _averages_second_step(launch: Launch, first: Step, second: Step) -> bool:
    if re.match(r"0\.1[6-9]\.", str(launch.trainer.get("megatron"))):
        return True
    # Other versions of this age stamp their lines to the microsecond, and the clock tells.
    if not (first.stamp and second.stamp and "." in first.stamp):
        return False
    try:
        elapsed = datetime.fromisoformat(second.stamp) - datetime.fromisoformat(first.stamp)
    except ValueError:
        return False
    clock_ms = elapsed.total_seconds() * 1000
    separated_ms = 2 * second.step_ms - first.step_ms
    return abs(clock_ms - separated_ms) < abs(clock_ms - second.step_ms)
