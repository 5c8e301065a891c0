"""Quote text so that bash and sbatch read it back unchanged."""

import re
import shlex
from collections.abc import Iterable

from megasweep.launchers.slurm.site import Options
from megasweep.sweeps.spec.launch_values import FOLDERS


class Code(str):
    """A word that bash is meant to expand."""


def word(text: object) -> str:
    return text if isinstance(text, Code) else shlex.quote(str(text))


def with_run_dir(text: str) -> str:
    """Return a word in which the marks of the run's folders are the script's own folder."""
    parts = re.split("|".join(FOLDERS), text)
    if len(parts) == 1:
        return text
    return Code('"$run_dir"'.join(part and shlex.quote(part) for part in parts))


def comment(text: str) -> str:
    """Make text safe in a comment, where a line break would let the rest run as code."""
    return "".join(character if character.isprintable() else "?" for character in text)


def one_flag_a_line(argv: Iterable[str]) -> list[str]:
    lines: list[list[str]] = []
    for text in argv:
        if text.startswith("--") or not lines:
            lines.append([])
        lines[-1].append(word(text))
    return [" ".join(line) for line in lines]


def directives(options: Options) -> list[str]:
    return [
        f"#SBATCH --{name}" + ("" if value is True else f"={_directive_value(str(value))}")
        for name, value in options.items()
    ]


def _directive_value(text: str) -> str:
    """Quote for sbatch, which expands nothing and takes a backslash as an escape in any quotes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
