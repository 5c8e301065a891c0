"""Text as bash and sbatch must be given it, to read it back unchanged."""

import re
import shlex
from collections.abc import Iterable

from megasweep.launchers.slurm.site import Options


class Code(str):
    """A word that bash is meant to expand."""


def word(text: object) -> str:
    return text if isinstance(text, Code) else shlex.quote(str(text))


def comment(text: str) -> str:
    """A line break would end the comment, and the rest would run."""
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
    """sbatch is no shell: it expands nothing, and a backslash escapes inside any quotes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
