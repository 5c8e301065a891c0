"""Split a script into statements, and those into words that are not yet expanded."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from megasweep.sweeps.errors import UsageError

# What chat tools, word processors and Markdown do to a pasted command.
_REPAIRS = (
    (re.compile("[\u200b\ufeff\ue000-\ue002]"), ""),
    (re.compile("[\u00a0\u202f]"), " "),
    (re.compile("[\u201c\u201d]"), '"'),
    (re.compile("[\u2018\u2019]"), "'"),
    (re.compile("[\u2010\u2011\u2212]"), "-"),
    (re.compile("(?<![^\\s\"'(])(-?[\u2013\u2014]{1,2}-?)(?=[a-zA-Z])"), "--"),
    (re.compile("(?<=\\w)[\u2013\u2014](?=\\w)"), "-"),
    (re.compile(r"^[ \t]*```.*|^[$%] ", re.MULTILINE), ""),
    (re.compile(r"(?<=\\\n)> "), ""),  # the shell's prompt for a continued line
    (re.compile(r"\\[ \t]+(#.*)?$", re.MULTILINE), "\\\\"),
)
_SKIPPED = re.compile(r"(?:[ \t]|\\\n|#.*)+")
_OPERATOR = re.compile(r"&&|\|\||;;|\|&|[\n;|()]|&(?!>)")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(["'\\]?)(\w+)["']?""")
_REDIRECTION = re.compile(r"(?:\d?>[>&|]?|&>>?|\d?<<<|\d?<&?)[ \t]*")
_ARRAY = re.compile(r"\w+\+?=\(")
_CLOSERS = {'"': '"', "`": "`", "$(": ")", "${": "}", "(": ")"}
_TEST_OPERATORS = ("&&", "||", "(", ")")


@dataclass
class Statement:
    line: int
    words: list[str] = field(default_factory=list)
    array: list[str] | None = None  # the items, where the last word is `NAME=` or `NAME+=`
    here_document: str | None = None  # as a word
    end: str = "\n"


def repaired(text: str) -> str:
    for pattern, replacement in _REPAIRS:
        text = pattern.sub(replacement, text)
    return text


def statements(text: str) -> Iterator[Statement]:
    current, tokens = Statement(1), _tokens(text + "\n")
    for token, line in tokens:
        if not current.words:
            current.line = line
        in_test = "[[" in current.words and "]]" not in current.words
        if token.startswith("<<"):
            current.here_document = token[2:]
        elif _ARRAY.fullmatch(token):
            current.words.append(token[:-1])
            current.array = _items(tokens, line)
        elif _OPERATOR.fullmatch(token) and not (in_test and token in _TEST_OPERATORS):
            current.end = token
            yield current
            current = Statement(line)
        else:
            current.words.append(token)
    yield current


def _items(tokens: Iterator[tuple[str, int]], line: int) -> list[str]:
    items: list[str] = []
    for token, _ in tokens:
        if token == ")":
            return items
        if token != "\n":
            items.append(token)
    raise UsageError(f"The array on line {line} is never closed.")


def _tokens(text: str) -> Iterator[tuple[str, int]]:
    """Words, operators and `<<` with a here-document, without comments and redirections."""
    at, line, opening = 0, 1, None
    while at < len(text):
        start = at
        if found := _SKIPPED.match(text, at):
            at = found.end()
        elif found := _HERE_DOCUMENT.match(text, at):
            at, opening = found.end(), found
        elif found := _OPERATOR.match(text, at) or _ARRAY.match(text, at):
            at = found.end()
            if opening and found[0] == "\n":
                document, at = _here_document(text, at, opening)
                opening = None
                yield f"<<{document}", line
            yield found[0], line
        elif found := _REDIRECTION.match(text, at):
            at = _word_end(text, found.end())
        else:
            at = _word_end(text, at)
            yield text[start:at], line
        line += text.count("\n", start, at)


def _here_document(text: str, at: int, opening: re.Match[str]) -> tuple[str, int]:
    """The word that expands as the document would, and where the document ends."""
    last = re.compile(rf"^[ \t]*{opening[2]}$", re.MULTILINE).search(text, at)
    body = text[at : last.start() if last else None]
    word = shlex.quote(body) if opening[1] else '"{}"'.format(body.replace('"', r"\""))
    return word, last.end() if last else len(text)


def _word_end(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\n;&|()<>":
        at = part_end(text, at)
    return at


def part_end(text: str, at: int, *, in_quotes: bool = False) -> int:
    """The end of the character, escape, quotation or substitution that starts here."""
    if text[at] == "\\":
        return at + 2
    if text[at] == "'" and not in_quotes:
        return (text.find("'", at + 1) + 1) or _unclosed(text, at, "'")
    opener = text[at : at + 2] if text[at] == "$" else text[at]
    if opener not in _CLOSERS or (in_quotes and opener == "("):
        return at + 1
    inside = at + len(opener)
    while inside < len(text) and text[inside] != _CLOSERS[opener]:
        inside = part_end(text, inside, in_quotes=opener == '"')
    return inside + 1 if inside < len(text) else _unclosed(text, at, opener)


def _unclosed(text: str, at: int, opener: str) -> int:
    line = text.count("\n", 0, at) + 1
    raise UsageError(f"The {opener} on line {line} is never closed.")
