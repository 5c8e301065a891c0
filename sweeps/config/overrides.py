"""Turn overrides as people type them into Hydra's grammar.

Hydra wants paths and `98,2,0` quoted, and would turn the text `1.10` into the number 1.1.
"""

import functools
import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from megasweep.sweeps.config.hydra_settings import own_key
from megasweep.sweeps.config.scalars import is_text
from megasweep.sweeps.config.secret_guard import (
    holds_inherited_secret,
    require_no_secret,
    without_secrets,
)
from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.secrets import looks_secret
from megasweep.sweeps.spec.axis_settings import split_layouts
from megasweep.sweeps.spec.datasets import is_dataset
from megasweep.sweeps.spec.flag_effects import ARGS

_OPEN_SECTIONS = (
    "env.",
    "sharding.",
    "workload.params.",
    "workload.requires.",
    "workload.patterns.",
    ARGS,
    "launcher.sbatch.",
    "launcher.report_sbatch.",
)
_ONE_TEXT = re.compile(
    r"model\.window_size|out|filter|parallel\.sizes|train\.split|workload\.(command|(patterns|requires)\..+)"
    r"|megatron\.args\.(split|window_size|pipeline.model.parallel.layout|step.batch.size.\w+)"
    r"|launcher\.(report_)?sbatch\..+"
    r"|launcher\.(partition|account|qos|constraint|exclude|python|mounts|setup|srun|devices)"
)
_LAYER_LISTS = (
    "model.moe_layer_freq",
    "model.window_",
    "model.linear_attention_freq",
    "model.hybrid_",
)
_MAYBE_TEXT = (*_OPEN_SECTIONS, "workload.", *_LAYER_LISTS)
_PATHS = ("data.path", "megatron.path", "megatron.script", "model.source", "image")
_HYDRA_SYNTAX = re.compile(r"""null$|['"\[{]|\w+\(""")
_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{]*})")
_COMMA_BLEND = re.compile(r"[\d.]+,[^,]*[^\d.,][^,]*(,[\d.]+,[^,]+)+")
_FUNCTION = re.compile(r"(?!choice)\w+\(")
# What Hydra reads as a number or a switch. Quoted text and interpolations are matched to skip them.
_ELEMENT = re.compile(
    r"""'(\\.|[^'\\])*'|"(\\.|[^"\\])*"|\$\{[^}]*\}|\\."""
    r"|(?P<before>(^|[\[{(,])\s*((?P<key>[A-Za-z_][\w-]*)\s*:\s*)?)"
    r"(?P<word>[+-]?((0|[1-9](_?\d)*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|nan|true|false)"
    r"(?=\s*([\]}),]|$))",
    re.IGNORECASE,
)


def to_hydra(override: str) -> str:
    """Quote an override so that Hydra parses what the user meant. Valid quoting is kept."""
    key, equals, value = override.partition("=")
    name = own_key(key.lstrip("+"))
    if key.startswith("~"):
        return _checked(override)
    if override == "sweep=null":  # the default, which Hydra's grammar cannot choose
        return "~sweep"
    if not equals:
        shown = without_secrets(override)
        raise UsageError(f"{shown!r} is not an override. Write KEY=VALUE, with no spaces at =.")
    require_no_secret(name, value)
    if name.startswith(_OPEN_SECTIONS):
        key = f"++{key.lstrip('+')}"  # whether or not some config file has set it already
    if not (_HYDRA_SYNTAX.match(value) and _parses(f"key={value}")):
        value = _quote_text(name, value)
    return _checked(f"{key}={_quote_elements(name, value)}")


def _quote_elements(name: str, value: str) -> str:
    """Quote each number or switch that is text to its setting, in a sweep, a list or a dict too."""

    def element(found: re.Match[str]) -> str:
        if not found["word"] or (found["key"] and not value.startswith("{")):
            return found[0]
        key = f"{name}.{found['key']}" if found["key"] else name
        return found["before"] + quoted(found["word"]) if is_text(key, found["word"]) else found[0]

    return value if _FUNCTION.match(value) else _ELEMENT.sub(element, value)


def _quote_text(name: str, value: str) -> str:
    if name.startswith("launcher.") and value in ("true", "false"):
        return value
    if name.startswith("launcher.") and value.startswith("[") and value.endswith("]"):
        return f"[{_each_quoted(value[1:-1])}]"
    if name == "parallel.layout":
        is_list = value.startswith("[") and value.endswith("]")
        texts = ",".join(map(quoted, split_layouts(value[1:-1] if is_list else value)))
        return f"[{texts}]" if is_list else texts
    if _ONE_TEXT.fullmatch(name):
        return quoted(value)
    if name.startswith("env.") and (looks_secret(name[4:], value) or holds_inherited_secret(value)):
        return quoted(value)
    if name in _PATHS:
        if is_dataset(value) or os.path.isdir(value):  # noqa: PTH112  (Path raises on a long name)
            return quoted(value)
        if name == "data.path" and (_COMMA_BLEND.fullmatch(value) or value.startswith("[")):
            return f"[{_each_quoted(value.strip('[]'))}]"
        return _each_quoted(value)
    if name.startswith("env."):  # in a list too, null leaves the variable out
        return re.sub(r"(?<![^,])'null'(?![^,])", "null", _each_quoted(value))
    if name.startswith(_MAYBE_TEXT) and not _parses(f"key={value}"):
        return _each_quoted(value)
    return value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _each_quoted(text: str) -> str:
    return ",".join(quoted(part.strip()) for part in _COMMA_OUTSIDE_BRACES.split(text))


@functools.lru_cache(maxsize=1024)
def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True


def _checked(override: str) -> str:
    if _parses(override):
        return override
    shown = without_secrets(override)
    raise UsageError(
        f"Cannot read the override {shown!r}. A value is a word, a number, a comma list, "
        "[a,list], range(START,STOP) or glob(PATTERN); put other text in quotes: KEY=\"'text'\"."
    )
