"""The course of a launch in Megatron-LM since 2020, and in the forks that print as it does."""

import json
import re

from megasweep.analysis.logs.log import Header, Log
from megasweep.analysis.logs.rules import (
    INTEGER,
    Match,
    before,
    label,
    line_end,
    next_part,
    onwards,
    previous_part,
    rule,
)
from megasweep.analysis.logs.step_lines import AFTER_ITERATION, HEAD, parse_step, stamp
from megasweep.analysis.logs.steps import Row

_SIZES = {
    "world_size": "using world size",
    "data_parallel_size": "data-parallel.size",
    "context_parallel_size": "context-parallel size",
    "tensor_model_parallel_size": "(?:(?<!-)tensor-| and )model-parallel size",
    "pipeline_model_parallel_size": "(?<!-)pipeline-model-parallel size",
}
_UNEQUAL = re.compile(
    r'"tensor": "([\w.]+)", "across": "(\w+)", "stage": (\d{1,6}), '
    r'"difference": (\d(?:\.\d+)?(?:e-\d+)?)\}'
)


@rule("megasweep: trainer ", r"(\{.*\})")
def _trainer(log: Log, match: Match) -> None:
    try:
        trainer = json.loads(match[1])
    except (ValueError, RecursionError):
        return
    log.begin(Header.TRAINER)
    log.launch.dialect, log.launch.trainer = "megatron", trainer


@rule("megasweep: audit ", r'\{"count": (\d{1,9}), "unequal": \[(.*?)\]\}')
def _audit(log: Log, match: Match) -> None:
    unequal = [
        {"tensor": tensor, "across": axis, "stage": int(stage), "difference": float(difference)}
        for tensor, axis, stage, difference in _UNEQUAL.findall(match[2])
    ]
    log.launch.audit = {"count": int(match[1]), "unequal": unequal}


@rule("using world size: ", r"\d.*")
def _world_size(log: Log, match: Match) -> None:
    log.begin(Header.WORLD_SIZE)
    line = match.string[match.start() : line_end(match) + 1]
    log.launch.dialect = "megatron"
    for name, printed in _SIZES.items():
        if size := re.search(rf"{printed}: ({INTEGER})\D", line):
            log.launch.arguments[name] = size[1]


@rule("padded vocab (size: ", rf"({INTEGER})\) with \d+ dummy tokens \(new size: ({INTEGER})\)")
def _padded_vocabulary(log: Log, match: Match) -> None:
    if not log.launch.has_trained:
        log.launch.arguments |= {"tokenizer_size": match[1], "padded_vocab_size": match[2]}


@rule("iteration ", AFTER_ITERATION)
def _step(log: Log, match: Match) -> None:
    line = onwards(match)
    row = parse_step(line)
    if row is None or "Training epoch" in before(match, 40):  # NeMo's
        return
    if "nan_iterations" not in row or (label(match) and not line.rstrip().endswith("|")):
        joined = parse_step(line + next_part(match)) or {}
        if len(joined) > len(row) and _has_counters(joined):
            row = joined
    # The first versions had no counters. Otherwise, a line without them was cut short.
    ends_well = line.rstrip().endswith("|") and line_end(match) < len(match.string)
    if _has_counters(row) or (ends_well and {"loss", "step_ms"} <= row.keys()):
        log.add_step("megatron", row, stamp(before(match, 40)))


def _has_counters(row: Row) -> bool:
    return {"step_ms", "skipped_iterations"} <= row.keys()


@rule("elapsed time per iteration (")
def _step_with_split_head(log: Log, match: Match) -> None:
    start = before(match).removeprefix(label(match))
    if HEAD.search(start):
        return
    earlier = previous_part(match)[-60:]
    line = earlier + start + onwards(match)
    if (head := HEAD.search(line)) and head.start() < len(earlier) < head.end():
        row = parse_step(line[head.start() :])
        if row and _has_counters(row):
            log.add_step("megatron", row, stamp(line[: head.start()]))


@rule("successfully loaded checkpoint from ", rf".{{0,1000}} at iteration +({INTEGER})")
def _resumed(log: Log, match: Match) -> None:
    if not log.launch.steps:
        log.launch.resumed_at = int(match[1])


@rule("saving checkpoint at iteration ", rf" *({INTEGER})")
def _saved(log: Log, match: Match) -> None:
    log.launch.saved_at.append(int(match[1]))


@rule("[after training is done]", " datetime")
@rule("exiting program ", r"(?:at iteration|after (?!receiving)).{0,80}\] datetime")
@rule("exiting the program at iteration ", r"\d")
def _done(log: Log, match: Match) -> None:
    log.launch.dialect = log.launch.dialect or "megatron"
    log.launch.done = True
