"""Decide by its setting whether an unquoted word is text, in a YAML file and in an override.

YAML 1.1 reads `off` as false, `022` as 18 and `1:30` as 90. Both it and Hydra read `12.10` as 12.1.
"""

import re

from megasweep.sweeps.config.hydra_settings import own_key
from megasweep.sweeps.config.validation import SECTIONS, TOP_LEVEL
from megasweep.sweeps.spec.fields import SWITCH_WORDS, as_typed
from megasweep.sweeps.spec.flag_effects import ARGS
from megasweep.sweeps.spec.releases import history

_TYPED = {*TOP_LEVEL, *(f"{section}.{key}" for section, keys in SECTIONS.items() for key in keys)}
_TEXT = re.compile(
    r"out|image|filter|(model|hardware|fp8|workload)\.name|model\.source|hardware\.gpu_name"
    r"|megatron\.(path|version)|workload\.(patterns|requires)\..+|launcher\.(report_)?sbatch\..+"
    r"|launcher\.(partition|account|qos|constraint|exclude|gpu_type|mounts|setup|srun|\w*python)"
)
_OCTAL_OR_CLOCK = re.compile(r"[+-]?0[\d_]+|.*:.*")
_VERSION = re.compile(r"[1-9]\d*\.\d*[1-9]0+")
_NAMES_A_VERSION = re.compile(
    r"(?i)(^|[._-])(ver(sion)?|release|tag|cuda|cudnn|nccl|rocm|python|(py)?torch)$"
)
_OTHER_BASE = re.compile(r"[+-]?0[xb].*")
_JOINED_NUMBERS = re.compile(r"(?!\d{1,3}(_\d{3})+$)\d+(_\d+)+")  # 2024_01, but not 1_000
# Hydra reads the files and calls back, so a warning cannot be returned through it.
_warnings: dict[str, None] = {}


def is_text(key: str, word: str) -> bool:
    """Whether the setting should get a word as text that a parser takes for a number or a switch.

    If either may be meant, and the setting has no type to decide it, the parser's reading stands,
    and `take_warnings` says so.
    """
    key = own_key(key)
    if _OCTAL_OR_CLOCK.fullmatch(word):  # a setting that is a number then reads 022 as 22
        return True
    if key == "workload.command":
        return True
    if _survives(word):
        return False
    if key.startswith("env."):
        return True
    if word.lower() in ("true", "false"):
        return False
    if _TEXT.fullmatch(key):
        return True
    flag = key.removeprefix(ARGS).lstrip("-").replace("-", "_")
    if key.startswith(ARGS) and (known := history(flag).values()):
        return any(one.kind == "str" and not one.nargs for one in known)
    return key not in _TYPED and _is_text_without_a_type(key, word)


def warn_once(text: str) -> None:
    _warnings[text] = None


def take_warnings() -> list[str]:
    """Return a warning for each value that may have been misread since the last call."""
    found = list(_warnings)
    _warnings.clear()
    return found


def _survives(word: str) -> bool:
    """Whether the parsed value would be written as the same word again."""
    if re.fullmatch(r"-?\d+\.\d+", word):
        return str(float(word)) == word
    return bool(re.fullmatch(r"true|false|0|-?[1-9]\d*", word))


def _is_text_without_a_type(key: str, word: str) -> bool:
    if _JOINED_NUMBERS.fullmatch(word) or ("." in word and _NAMES_A_VERSION.search(key)):
        return True
    if word.lower() in SWITCH_WORDS:
        _warn(key, word, SWITCH_WORDS[word.lower()])
    elif _VERSION.fullmatch(word):
        _warn(key, word, float(word))
    elif _OTHER_BASE.fullmatch(word):
        _warn(key, word, int(word.replace("_", ""), 0))
    return False


def _warn(key: str, word: str, value: float) -> None:
    plain = as_typed(value)
    warn_once(
        f"{key}={word} is read as {plain}. Write {plain} if you mean that. For text, write "
        f"'{word}' in a file, or \"'{word}'\" in an override and in hydra.sweeper.params."
    )
