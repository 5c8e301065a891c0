"""Megatron's dump of its arguments: `  hidden_size ........ 768`."""

import re

from megasweep.analysis.logs.log import Header, Log
from megasweep.analysis.logs.rules import Match, before, block, label, rule

# A long name has no dots. The value is not consumed, as the next argument may be glued to it.
_ARGUMENT = re.compile(r" ([a-z_]\w{0,80}) (?:\.+|(?<=\w{32} )) (?=([^\n]{0,2000})\n)")
_WHOLE = re.compile(r"  [a-z_]\w{0,80} \.* \S")
_END_OF_VALUE = re.compile(r"[\w.+-]{1,20}")


@rule("rguments ----")
def _arguments(log: Log, match: Match) -> None:
    banner = re.search(r"-{4} (end of )?(?:[\w-]+ ){0,2}[aA]$", before(match, 80))
    if not banner or banner[1]:
        return
    log.begin(Header.ARGUMENTS)
    dump = block(match, "- end of ", "using world size: ")
    if own := label(match):
        dump = _mended(dump, own)
    log.launch.dialect = "megatron"
    for name, value in _ARGUMENT.findall(dump):
        log.launch.arguments.setdefault(name, value.strip())


def _mended(dump: str, own_label: str) -> str:
    """srun cuts a long burst of output anywhere, and labels each part as a line."""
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
