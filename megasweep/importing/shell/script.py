"""Follow a script's assignments and branches, and collect the commands that it would run."""

import fnmatch
import re
from dataclasses import dataclass

from megasweep.importing.shell.conditions import holds
from megasweep.importing.shell.statements import Statement, statements
from megasweep.importing.shell.variables import UNKNOWN, Variables, as_run
from megasweep.sweeps.errors import UsageError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARING = ("export", "declare", "local", "readonly", "typeset")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_RUNS_ITS_INPUT = re.compile(rf"sbatch|{_SHELL.pattern}")
_OPENING = ("if", "case", "for", "while", "until")
_KEYWORDS = (*_OPENING, "then", "elif", "else", "do", "fi", "esac", "done", "{", "}")
_MOST_EVALUATED = 100


@dataclass
class Command:
    line: int
    words: list[str]
    env: dict[str, str]


@dataclass(kw_only=True)
class _Block:
    line: int
    is_reached: bool
    is_active: bool
    is_decided: bool = False  # one of its branches was taken
    is_guess: bool = False
    subject: str | None = None  # of a `case`
    awaits_pattern: bool = False


class Script:
    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.commands: list[Command] = []
        self.doubts: list[str] = []
        self._exported: dict[str, None] = {}
        self._blocks: list[_Block] = []
        self._status: bool | None = None
        self._evaluated = 0

    def read(self, text: str, within: Command | None = None) -> None:
        """`within` is the command, such as `srun bash -c`, whose argument the text is."""
        joiner = ""
        for statement in statements(text):
            statement.line = within.line if within else statement.line
            self._follow_keywords(statement)
            block = self._blocks[-1] if self._blocks else None
            if block and block.awaits_pattern:
                self._match_pattern(block, statement)
            elif block and not block.is_active:
                self._skip(statement)
            elif statement.words and self._is_due(joiner):
                self._simple(statement, within)
            if block and statement.end == ";;":
                block.awaits_pattern, block.is_active = True, False
            if statement.words or statement.end != "\n":
                joiner = statement.end

    def _is_due(self, joiner: str) -> bool:
        return {"&&": self._status is not False, "||": self._status is False}.get(joiner, True)

    def _follow_keywords(self, statement: Statement) -> None:
        while statement.words and statement.words[0] in _KEYWORDS:
            keyword = statement.words.pop(0)
            if keyword in _OPENING:
                self._open(keyword, statement)
            elif self._blocks:
                self._turn(keyword, self._blocks[-1])

    def _open(self, keyword: str, statement: Statement) -> None:
        is_reached = not self._blocks or self._blocks[-1].is_active
        block = _Block(line=statement.line, is_reached=is_reached, is_active=is_reached)
        self._blocks.append(block)
        words = statement.words
        if keyword == "case" and words:
            block.subject = as_run(self.variables.text(words[0]))
            block.is_guess, block.is_active = UNKNOWN in block.subject, False
            block.awaits_pattern, statement.words = True, words[2:]
        elif keyword == "for":
            values = [field for word in words[2:] for field in self.variables.fields(word)]
            if is_reached and values:
                self.variables.assign(words[0], values[:1])
                self.doubts += [f"only the first pass of the loop on line {block.line} is read"]
            statement.words = []
        elif keyword in ("while", "until"):
            block.is_active, block.is_guess = False, True

    def _turn(self, keyword: str, block: _Block) -> None:
        is_open = block.is_reached and not block.is_decided
        if keyword == "then":
            block.is_active = is_open and self._status is True
            block.is_guess = is_open and self._status is None
            block.is_decided |= block.is_active
        elif keyword in ("elif", "else"):
            block.is_active = is_open
        elif keyword in ("fi", "esac", "done"):
            self._blocks.pop()

    def _match_pattern(self, block: _Block, statement: Statement) -> None:
        for word in statement.words:
            fits = fnmatch.fnmatchcase(block.subject or "", self.variables.text(word))
            if fits and block.is_reached and not block.is_decided:
                block.is_active = block.is_decided = True
        block.awaits_pattern = statement.end != ")"

    def _skip(self, statement: Statement) -> None:
        matters = any(_ASSIGNMENT.match(word) or word[:2] == "--" for word in statement.words)
        for block in self._blocks:
            if matters and block.is_guess and block.is_reached:
                self.doubts.append(
                    f"the condition on line {block.line} is only known when the script runs, "
                    "and is taken for false"
                )

    def _simple(self, statement: Statement, within: Command | None) -> None:
        words, self._status = statement.words, None
        if words[0] in ("[", "[[", "test"):
            inside = words[1:] if words[0] == "test" else words[1:-1]
            self._status = holds([as_run(self.variables.text(word)) for word in inside])
        elif words[0] in _DECLARING or all(map(_ASSIGNMENT.match, words)):
            self._declare(statement)
        elif words[0] == "unset":
            for name in words[1:]:
                self.variables.values.pop(name, None)
        elif words[0] in ("source", "."):
            self.doubts.append(f"the file that line {statement.line} sources is not read")
        else:
            self._command(statement, within)

    def _declare(self, statement: Statement) -> None:
        variables = self.variables
        for word in statement.words:
            if statement.words[0] == "export" and word != "export":
                self._exported[re.split(r"\+?=", word)[0]] = None
            if not (found := _ASSIGNMENT.fullmatch(word)):
                continue
            name, appends, value = found.groups()
            earlier = variables.values.get(name, []) if appends else []
            if statement.array is not None and not value:
                items = [field for item in statement.array for field in variables.fields(item)]
                variables.assign(name, earlier + items)
            else:
                variables.assign(name, ["".join(earlier[:1]) + variables.text(value), *earlier[1:]])

    def _command(self, statement: Statement, within: Command | None) -> None:
        values, words = self.variables.values, list(statement.words)
        env = {name: values[name][0] for name in self._exported if values.get(name)}
        env |= within.env if within else {}
        while found := _ASSIGNMENT.fullmatch(words[0]):
            env[found[1]] = self.variables.text(found[3])
            words.pop(0)
        fields = [field for word in words for field in self.variables.fields(word)]
        outer = within.words if within else []
        if statement.here_document and fields and _RUNS_ITS_INPUT.fullmatch(fields[0]):
            fields += ["sh", "-c", self.variables.text(statement.here_document)]
        if (start := _start_of_inner_script(fields)) is not None:
            self._evaluated += 1
            if self._evaluated > _MOST_EVALUATED:
                raise UsageError(f"Line {statement.line} evaluates itself without end.")
            inner = fields[1:] if fields[0] == "eval" else fields[start : start + 1]
            self.read(" ".join(inner), Command(statement.line, outer + fields[: start - 1], env))
        elif fields and fields[0].startswith("--") and self.commands:
            self.commands[-1].words += fields  # a backslash was lost, or a comment came between
        elif fields:
            self.commands.append(Command(statement.line, outer + fields, env))


def _start_of_inner_script(fields: list[str]) -> int | None:
    if fields[:1] == ["eval"]:
        return 1
    for at, word in enumerate(fields[:-1]):
        if re.fullmatch(r"-[a-z]*c", word) and any(map(_SHELL.fullmatch, fields[:at][-2:])):
            return at + 1
    return None
