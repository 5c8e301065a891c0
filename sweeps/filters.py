"""`filter=`: a condition on a point, in a small part of Python that can only do arithmetic."""

import ast
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from megasweep.sweeps.errors import UsageError, choices
from megasweep.sweeps.layout import Layout
from megasweep.sweeps.settings import Settings

_LONGEST = 2000
_NODES = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Set),
    *(ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
)
_VALUES: dict[str, Callable[[Settings, Layout], Any]] = {
    **{axis: lambda s, at, n=n: at[n] or 0 for n, axis in enumerate(Layout._fields)},
    "edp": lambda s, at: at.edp,
    "micro_batches": lambda s, at: at.micro_batches(s.train.global_batch_size),
    "gpus_per_node": lambda s, at: s.gpus_per_node,
    "nodes": lambda s, at: -(-at.gpus // s.gpus_per_node),
    "global_batch_size": lambda s, at: s.train.global_batch_size,
    "seq_length": lambda s, at: s.model.seq_length,
    "num_layers": lambda s, at: s.model.num_layers,
    "model": lambda s, at: s.model.name,
    "hardware": lambda s, at: s.hardware.name,
    "dtype": lambda s, at: s.dtype,
    "fp8": lambda s, at: s.fp8.label,
    "impl": lambda s, at: s.impl,
    "true": lambda s, at: True,
    "false": lambda s, at: False,
}
_WORDS = ("recompute", "attention_backend", "model", "hardware", "dtype", "fp8", "impl")


def passes(s: Settings, at: Layout) -> bool:
    if s.filter is None:
        return True
    code = _compiled(s.filter)
    values = {name: _VALUES[name](s, at) for name in code.co_names}
    try:
        return bool(eval(code, {"__builtins__": {}}, values))
    except (ArithmeticError, TypeError) as error:
        where = ", ".join(f"{name}={value}" for name, value in values.items())
        raise UsageError(f"filter={s.filter!r} fails at {where}: {error}.") from None


@functools.cache
def _compiled(text: str) -> CodeType:
    if len(text) > _LONGEST:
        raise UsageError(f"filter is longer than {_LONGEST} characters. Shorten it.")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval")
        for node in ast.walk(tree):
            _check(node)
        _require_condition(tree.body)
        return compile(tree, "filter", "eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        problem = error.msg if isinstance(error, SyntaxError) else str(error)
    raise UsageError(
        f"filter={text!r} is not valid: {problem.rstrip('.')}. A filter has names, numbers, "
        "'text', + - * / // %, comparisons, in, and, or and not, as in tp <= gpus_per_node."
    )


def _check(node: ast.AST) -> None:
    if not isinstance(node, _NODES):
        shown = ast.unparse(node) or "that operator"
        hint = (
            f"; write {node.attr}"
            if isinstance(node, ast.Attribute) and node.attr in _VALUES
            else ""
        )
        raise ValueError(f"{shown} is not allowed{hint}")
    if isinstance(node, ast.Name) and node.id not in _VALUES:
        raise UsageError(
            f"filter has the unknown name {node.id}; text needs quotes. {choices(node.id, _VALUES)}"
        )
    if isinstance(node, ast.BinOp) and any(map(_is_no_number, ast.walk(node))):
        raise ValueError(f"{ast.unparse(node)} does arithmetic on something that is no number")


def _require_condition(node: ast.expr) -> None:
    """To Python, `tp <= 8, pp > 1` is a pair, and a pair or a text is always true."""
    if isinstance(node, ast.BoolOp):
        for part in node.values:
            _require_condition(part)
    elif isinstance(node, ast.UnaryOp):
        _require_condition(node.operand)
    elif isinstance(node, ast.Tuple | ast.List | ast.Set):
        raise ValueError("join conditions with and, and write several values as tp in (1, 2)")
    elif not isinstance(node, ast.Compare) and _is_no_number(node):
        raise ValueError(f"{ast.unparse(node)} is no condition; compare it with something")


def _is_no_number(node: ast.AST) -> bool:
    """Text or a list could be multiplied until it fills the memory."""
    if isinstance(node, ast.Constant):
        return not isinstance(node.value, int | float)
    is_word = isinstance(node, ast.Name) and node.id in _WORDS
    return is_word or isinstance(node, ast.Tuple | ast.List | ast.Set)
