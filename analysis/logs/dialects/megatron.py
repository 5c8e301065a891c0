"""Read the arguments, steps and checkpoints that Megatron-LM (since 2020) and its forks log."""

import re

from megasweep.analysis.logs.launch import Row
from megasweep.analysis.logs.log import Header, Log
from megasweep.analysis.logs.rules import (
    INTEGER,
    OBJECT,
    Match,
    before,
    block,
    json_object,
    label,
    line_end,
    next_part,
    onwards,
    previous_part,
    rule,
)
from megasweep.analysis.logs.step_lines import AFTER_ITERATION, HEAD, parse_step, stamp

_SIZES = {
    "world_size": "using world size",
    "data_parallel_size": "data-parallel.size",
    "context_parallel_size": "context-parallel size",
    "tensor_model_parallel_size": "(?:(?<!-)tensor-| and )model-parallel size",
    "pipeline_model_parallel_size": "(?<!-)pipeline-model-parallel size",
}
# A line of the dump, such as `  hidden_size .... 768`. A long name has no dots. The value is not
# consumed, since the next argument may be glued to it.
_ARGUMENT = re.compile(r" ([a-z_]\w{0,80}) (?:\.+|(?<=\w{32} )) (?=([^\n]{0,2000})\n)")
_WHOLE = re.compile(r"  [a-z_]\w{0,80} \.* \S")
_END_OF_VALUE = re.compile(r"[\w.+-]{1,20}")
_UNEQUAL = re.compile(
    r'"tensor": "([\w.]+)", "across": "(\w+)", "stage": (\d{1,6}), '
    r'"difference": (\d(?:\.\d+)?(?:e-\d+)?)\}'
)


@rule("megasweep: trainer ", OBJECT)
def _trainer(log: Log, match: Match) -> None:
    if trainer := json_object(match):
        log.begin(Header.TRAINER)
        log.launch.dialect, log.launch.trainer = "megatron", trainer


@rule("megasweep: audit ", r'\{"count": (\d{1,9}), "unequal": \[(.*?)\]\}')
def _audit(log: Log, match: Match) -> None:
    unequal = [
        {"tensor": tensor, "across": axis, "stage": int(stage), "difference": float(difference)}
        for tensor, axis, stage, difference in _UNEQUAL.findall(match[2])
    ]
    log.launch.audit = {"count": int(match[1]), "unequal": unequal}


@rule("megasweep: observed ", r'\{"step": (\d{1,12})\}')
def _observed(log: Log, match: Match) -> None:
    log.launch.observed_at.append(int(match[1]))


@rule("megasweep: pruned ", OBJECT)
def _pruned(log: Log, match: Match) -> None:
    log.launch.pruned = str((json_object(match) or {}).get("cause", "it was behind its rivals"))


@rule("using world size: ", r"\d.*")
def _world_size(log: Log, match: Match) -> None:
    log.begin(Header.WORLD_SIZE)
    line = match.string[match.start() : line_end(match) + 1]
    log.launch.dialect = "megatron"
    for name, printed in _SIZES.items():
        if size := re.search(rf"{printed}: ({INTEGER})\D", line):
            log.launch.arguments[name] = size[1]


@rule("rguments ----")
def _arguments(log: Log, match: Match) -> None:
    banner = re.search(r"-{4} (end of )?(?:[\w-]+ ){0,2}[aA]$", before(match, 80))
    if not banner or banner[1]:
        return
    log.begin(Header.ARGUMENTS)
    dump = block(match, "- end of ", "using world size: ")
    if own := label(match):
        dump = _rejoined(dump, own)
    log.launch.dialect = "megatron"
    for name, value in _ARGUMENT.findall(dump):
        log.launch.arguments.setdefault(name, value.strip())


def _rejoined(dump: str, own_label: str) -> str:
    """Rejoin the lines that srun split. It cuts a long burst anywhere, and labels each part."""
    lines = [""]
    for labelled in dump.split("\n")[:-1]:
        if labelled.startswith(own_label):
            line = labelled.removeprefix(own_label)
            if not _WHOLE.search(line) and _continues(lines[-1], line):
                lines[-1] += line
            else:
                lines.append(line)
    return "\n".join(lines) + "\n"


def _continues(start: str, rest: str) -> bool:
    if _WHOLE.search(start):
        return _END_OF_VALUE.fullmatch(rest) is not None
    return _WHOLE.search(start + rest) is not None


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
