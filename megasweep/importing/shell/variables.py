"""A script's variables, and the expansion of words. What cannot be known is marked, not guessed."""

import ast
import operator
import re
from collections.abc import Callable

from megasweep.importing.shell.statements import part_end
from megasweep.sweeps.errors import UsageError

UNKNOWN = "\ue000"  # precedes the text of an unset variable, or of a command's output
_SPLIT, _QUOTED = "\ue001", "\ue002"
_UNSET = re.compile(rf"{UNKNOWN}+\$\{{[\w@*#]+\}}")
_PLAIN = re.compile(r"\$([A-Za-z_]\w*|[\d@*#])")
_BRACED = re.compile(r"(\w+|[@*#])(?:\[([@*]|\d{1,9})\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_LONGEST = 2**20
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, power: int(float(base) ** power),
}


def as_run(text: str) -> str:
    """With unset variables empty, as in a run without arguments."""
    return _UNSET.sub("", text)


class Variables:
    def __init__(self) -> None:
        self.values: dict[str, list[str]] = {}  # a plain variable is an array of one
        self.read: set[str] = set()

    def assign(self, name: str, items: list[str]) -> None:
        if sum(len(item) + 1 for item in items) > _LONGEST:
            raise UsageError(f"The variable {name} grows beyond {_LONGEST:,} characters.")
        self.values[name] = items

    def fields(self, word: str) -> list[str]:
        """What a word becomes as a command's arguments."""
        parts = self._expanded(word, in_quotes=False, splits=True).split(_SPLIT)
        return [part.replace(_QUOTED, "") for part in parts if part]

    def text(self, word: str) -> str:
        """What a word becomes as a variable's value."""
        expanded = self._expanded(word, in_quotes=False, splits=False)
        return expanded.replace(_QUOTED, "").replace(_SPLIT, " ")

    def _expanded(self, word: str, *, in_quotes: bool, splits: bool) -> str:
        parts, at = [], 0
        while at < len(word):
            plain = _PLAIN.match(word, at)
            end = plain.end() if plain else part_end(word, at, in_quotes=in_quotes)
            part = f"${{{plain[1]}}}" if plain else word[at:end]
            parts.append(self._part(part, in_quotes=in_quotes, splits=splits))
            at = end
        return "".join(parts)

    def _part(self, part: str, *, in_quotes: bool, splits: bool) -> str:
        if len(part) == 1 or part[0] == "(":
            return _SPLIT if splits and part.isspace() else part
        if part[0] == "\\":
            is_escape = not in_quotes or part[1] in '$`"\\\n'
            return part[1].strip("\n") if is_escape else part
        if part[0] == "'":
            return _QUOTED + part[1:-1]
        if part[0] == '"':
            mark = _QUOTED * (not part.endswith('[@]}"'))  # an empty array is no word at all
            return mark + self._expanded(part[1:-1], in_quotes=True, splits=False)
        if part.startswith("$(("):
            return self._arithmetic(part[2:-1])
        if part.startswith("${"):
            return self._parameter(part[2:-1], splits=splits)
        return f"{UNKNOWN}$(...)"

    def _parameter(self, inside: str, *, splits: bool) -> str:
        found = _BRACED.fullmatch(inside)
        if not found:
            return f"{UNKNOWN}${{{''.join(inside.split())}}}"
        name, index, test, other = found.groups("")
        value = self._value(name, index)
        is_set = value is not None and (bool(as_run(value)) or ":" not in test)
        if test.endswith("=") and not is_set:
            self.assign(name, [value := self.text(other)])
        elif test.endswith("+") or (test.endswith("-") and not is_set):
            is_used = is_set or test.endswith("-")
            return self._expanded(other, in_quotes=False, splits=splits) if is_used else ""
        if value is None:
            return f"{UNKNOWN}${{{name}}}"
        return re.sub(r"\s+", _SPLIT, value) if splits else value

    def _value(self, name: str, index: str) -> str | None:
        self.read.add(name)
        if (items := self.values.get(name)) is None:
            return None
        chosen = items if index in ("@", "*") else items[int(index or 0) :][:1]
        return (" " if index == "*" else _SPLIT).join(chosen)

    def _arithmetic(self, expression: str) -> str:
        try:
            return str(self._number(ast.parse(self._in_quotes(expression), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, IndexError, ArithmeticError):
            return f"{UNKNOWN}$((...))"

    def _in_quotes(self, text: str) -> str:
        """As between double quotes."""
        return self._expanded(text, in_quotes=True, splits=False).replace(_QUOTED, "")

    def _number(self, node: ast.expr) -> int:
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        if isinstance(node, ast.Name):
            self.read.add(node.id)
            return int(self.values[node.id][0])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return -self._number(node.operand)
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](self._number(node.left), self._number(node.right))
        raise ValueError
