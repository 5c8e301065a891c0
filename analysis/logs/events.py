"""Read a TensorBoard event file as a launch. It needs TensorBoard's message types, and no torch."""

import contextlib
import importlib.util
import json
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from megasweep.analysis.logs.arguments import Arguments
from megasweep.analysis.logs.launch import Launch, Memory, Row, Validation
from megasweep.analysis.logs.step_lines import field_name

DIALECT = "tensorboard"
_NO_LIBRARY = 'event files need TensorBoard: in megasweep\'s source, `pip install ".[tensorboard]"`'
_NO_LOSS = "it has no training loss under a tag of Megatron, NeMo or torchtitan"
# Each of Megatron's (and Megatron-Bridge's), NeMo's and torchtitan's, where `field_name` differs.
_FIELDS = {
    "reduced_train_loss": "loss",
    "loss_metrics/global_avg_loss": "loss",
    "iteration-time": "step_s",
    "train_step_timing in s": "step_s",
    "time_metrics/end_to_end(s)": "step_s",
    "batch-size": "global_batch_size",
    "throughput(tps)": "tokens_per_s_per_gpu",
}
_VALIDATION = ("lm loss validation", "val_loss", "validation_metrics/loss")
_NOT_OF_A_STEP = re.compile(r" vs (samples|tokens)$|validation")
_STATE = (
    *("iteration", "curr_iteration", "num_floating_point_operations_so_far"),
    *("do_train", "do_valid", "do_test"),
)
_TEXT = "/text_summary"
_LONGEST_TEXT = 2000  # as in a log
_HEADER = struct.Struct("<QI")  # a record's length, and a checksum of that
_FOOTER_BYTES = 4


def is_event_file(path: Path) -> bool:
    return ".tfevents." in path.name and not path.name.endswith(".profile-empty")


@dataclass
class _Logged:
    rows: dict[int, Row] = field(default_factory=dict)
    clock: dict[int, float] = field(default_factory=dict)  # when each step's first event came
    validations: dict[int, list[float]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    is_whole: bool = False


def read_events(path: Path) -> list[Launch] | str:
    """Return the file's one launch, or why it has none."""
    if importlib.util.find_spec("tensorboard") is None:
        return _NO_LIBRARY
    launch = _launch(_logged(path))
    return [launch] if launch.steps else _NO_LOSS


def _records(path: Path) -> Iterator[bytes]:
    """TensorBoard's own reader sums each record's check in Python, which is many times slower."""
    left = path.stat().st_size
    with path.open("rb") as file:
        while left:
            length = _HEADER.unpack(file.read(_HEADER.size))[0] if left >= _HEADER.size else 0
            left -= _HEADER.size + length + _FOOTER_BYTES
            if not length or left < 0:
                raise EOFError
            record = file.read(length + _FOOTER_BYTES)
            if not any(record[length:]):  # a crash on NFS leaves zeros, also within a record
                raise EOFError
            yield record[:length]


def _logged(path: Path) -> _Logged:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    logged, fields = _Logged(), dict[str, str | None]()
    with contextlib.suppress(EOFError, DecodeError):
        for event in map(Event.FromString, _records(path)):
            for value in event.summary.value:
                tag, step = value.tag, event.step
                if tag.endswith(_TEXT):
                    text = b"".join(value.tensor.string_val[:1]).decode(errors="replace")
                    logged.texts[tag.removesuffix(_TEXT)] = text
                elif (number := _number(value)) is None or not 0 <= step < 10**12:
                    continue
                elif tag in _VALIDATION:
                    logged.validations.setdefault(step, []).append(number)
                elif name := fields[tag] if tag in fields else fields.setdefault(tag, _field(tag)):
                    logged.rows.setdefault(step, {})[name] = number
                    logged.clock.setdefault(step, event.wall_time)
        logged.is_whole = True
    return logged


def _field(tag: str) -> str | None:
    return None if _NOT_OF_A_STEP.search(tag) else _FIELDS.get(tag) or field_name(tag)


def _number(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    numbers = value.tensor.float_val or value.tensor.double_val  # the newer form of a scalar
    return float(numbers[0]) if len(numbers) == 1 else None


def _launch(logged: _Logged) -> Launch:
    launch = Launch(dialect=DIALECT)
    with contextlib.suppress(ValueError, KeyError, TypeError):
        launch.trainer = dict(json.loads(logged.texts.pop("megasweep"))["trainer"])
    if "train_iters" in logged.texts:  # otherwise the texts are not Megatron's arguments
        launch.arguments = _as_dumped(logged.texts)
    arguments = Arguments(logged.texts if launch.arguments else {})
    launch.train_iters = arguments.size("train_iters")
    launch.resumed_at = arguments.size("iteration") or 0
    rows = {step: row for step, row in sorted(logged.rows.items()) if "loss" in row}
    if not rows:
        return launch
    _time_steps(rows, logged.clock if launch.arguments else None)
    for step, row in rows.items():
        allocated, peak = (
            row.pop(f"mem_{x}allocated_bytes", math.nan) / 2**20 for x in ("", "max_")
        )
        if peak > 0:  # it only grows
            launch.memory = [Memory(step, None, allocated, peak, None, None)]
        if not math.isfinite(row["loss"]):
            row["nan_iterations"] = 1
        launch.steps.append(row | {"iteration": step})
    first, last = min(rows), max(rows)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        launch.first_stamps = [datetime.fromtimestamp(logged.clock[first], UTC).isoformat()]
    if interval := arguments.paths("save") and arguments.size("save_interval"):
        launch.saved_at = [step for step in rows if step % interval == 0]
    launch.validations = list(_validations(logged.validations, arguments))
    launch.drop_repeats()
    if launch.train_iters:
        launch.done = last + (arguments.size("tensorboard_log_interval") or 1) > launch.train_iters
    else:
        launch.done = logged.is_whole
    return launch


def _as_dumped(texts: dict[str, str]) -> dict[str, str]:
    """Undo what Megatron's set-up does to its arguments after a log's dump, and before these."""
    dumped = {name: text[:_LONGEST_TEXT] for name, text in texts.items() if name not in _STATE}
    if dumped.get("lr_decay_iters") == dumped["train_iters"]:
        dumped["lr_decay_iters"] = "None"
    if dumped.get("pretrained_checkpoint", "None") != "None":
        dumped["finetune"] = "False"
    return dumped


def _time_steps(rows: dict[int, Row], clock: dict[int, float] | None) -> None:
    """Megatron writes its step time only if asked, but writes its other events as steps end."""
    if timed := [row for row in rows.values() if "step_s" in row]:
        for row in timed:
            row["step_ms"] = 1000 * row.pop("step_s")
        if timed[0] is not next(iter(rows.values())):
            del timed[0]["step_ms"]  # it is a mean that includes the first step
    elif clock:
        for earlier, step in zip(rows, list(rows)[1:], strict=False):
            rows[step]["step_ms"] = 1000 * (clock[step] - clock[earlier]) / (step - earlier)


def _validations(losses: dict[int, list[float]], arguments: Arguments) -> Iterator[Validation]:
    """At its last step Megatron writes, under one tag, a due validation, its own, and the test."""
    interval, last = arguments.size("eval_interval"), arguments.size("train_iters")
    validates = arguments.word("do_valid") not in ("0", "False")
    for step, found in sorted(losses.items()):
        splits = ["validation"]
        if interval and step == last:
            splits = splits * validates * (1 + (step % interval == 0)) + ["test"]
        for split, loss in zip(splits, found, strict=False):
            yield Validation(step, split, loss, None)
