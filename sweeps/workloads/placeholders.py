"""Fill in each `{name}` in a command. `{{name}}` becomes `{name}`, and other braces are text."""

import contextlib
import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from megasweep.sweeps.config.environment import ATTEMPT_VARIABLE
from megasweep.sweeps.errors import choices
from megasweep.sweeps.spec.budget import BUDGET_FIELDS
from megasweep.sweeps.spec.fields import as_typed
from megasweep.sweeps.spec.layout import Layout, config_key
from megasweep.sweeps.spec.model import Model
from megasweep.sweeps.spec.settings import Settings, Train
from megasweep.sweeps.workloads.scope import shared_settings

# The config key behind each placeholder.
KEYS = {
    **{axis: config_key(axis) for axis in Layout._fields},
    **{f.name: f"train.{f.name}" for f in dataclasses.fields(Train) if f.name not in BUDGET_FIELDS},
    "tokens": "train.tokens",
    **{field.name: f"model.{field.name}" for field in dataclasses.fields(Model)[1:]},
    "model": "model",
    "dtype": "dtype",
    "impl": "impl",
    "fp8": "fp8",
    "data_path": "data.path",
}
# These are known only once the run has started. The runner then fills in each variable's value.
_LATE = {
    "nodes": "NNODES",
    "gpus_per_node": "LOCAL_WORLD_SIZE",
    "node_rank": "NODE_RANK",
    "rank": "RANK",
    "local_rank": "LOCAL_RANK",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
    "run_dir": ATTEMPT_VARIABLE,
}
_PLACEHOLDER = re.compile(r"\{(\{[A-Za-z_][\w.]*\})\}|(?<!\$)\{([A-Za-z_][\w.]*)\}")


def names_in(word: str) -> list[str]:
    return [found[2] for found in _PLACEHOLDER.finditer(word) if found[2]]


def require_known(names: Collection[str], params: Collection[str]) -> None:
    known = list(dict.fromkeys([*params, *_LATE, *KEYS]))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"command has the unknown placeholder {{{unknown[0]}}}. Give it a value with "
            f"+workload.params.{unknown[0]}=VALUE, or double its braces to keep it as text. "
            + choices(unknown[0], known)[:-1]
        )
    if unused := [name for name in params if name not in names]:
        raise ValueError(f"params.{unused[0]} would do nothing: the command has no {{{unused[0]}}}")


def values(s: Settings, at: Layout) -> dict[str, Any]:
    settings = shared_settings(s)
    by_name = {name: settings.get(key) for name, key in KEYS.items()}
    return by_name | at._asdict() | {"model": s.model.name, "fp8": s.fp8.label}


def filled(word: str, known: Mapping[str, Any], *, for_shell: bool) -> str:
    """Fill in one word. A value stays within that word, and is never read as shell code."""

    def text(found: re.Match[str]) -> str:
        escaped, name = found.groups()
        if escaped:
            return escaped
        if not for_shell:
            return _text(known[name]) if name in known else f"<<{_LATE[name]}>>"
        quote = _open_quote(word[: found.start()])
        value = shlex.quote(_text(known[name])) if name in known else f'"${_LATE[name]}"'
        return quote + value + quote

    return _PLACEHOLDER.sub(text, word)


def _open_quote(line: str) -> str:
    """Return the quotation mark that is still open at the end of this part of a shell line."""
    for quote in ("", "'", '"'):
        with contextlib.suppress(ValueError):
            shlex.split(line + quote)
            return quote
    return ""


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "" if value is None else as_typed(value)
