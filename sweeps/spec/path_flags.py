"""Megatron's flags that name files and folders, which a run must find wherever it starts."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megasweep.sweeps.files import user_path
from megasweep.sweeps.spec.flag_effects import PathUse, effects_of
from megasweep.sweeps.spec.launch_values import FOLDERS
from megasweep.sweeps.spec.releases import history

_READS_THE_HUB = ("HuggingFaceTokenizer", "MultimodalTokenizer", "SFTTokenizer")
_WEIGHT = re.compile(r"[\d.]+(e[+-]?\d+)?", re.IGNORECASE)
_EXIT = "exit_on_missing_checkpoint"


def use_of(flag: str) -> PathUse | None:
    """Return what Megatron does with the flag's paths, or None if the flag takes none."""
    return effects_of(flag).path


def with_absolute_paths(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Make relative paths absolute, from the folder in which the command was typed."""
    return {
        name: _absolute(name, value, flags) if use_of(name) else value
        for name, value in flags.items()
    }


def as_launched(flags: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags for the command line. A run's id hashes them as they were typed.

    Megatron trains from random weights if `load` holds no checkpoint. That is wanted only where
    the run saves to the same folder, and so has nothing to resume from the first time.
    """
    launched = with_absolute_paths(flags)
    if loads_other_checkpoint(launched.get("load"), launched.get("save")) and _EXIT not in given:
        launched[_EXIT] = True
    return launched


def loads_other_checkpoint(load: object, save: object) -> bool:
    """Whether a run starts from the user's checkpoint, and does not just resume from its own."""
    return bool(load) and (not save or os.path.realpath(str(load)) != os.path.realpath(str(save)))


def _absolute(flag: str, value: Any, flags: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_absolute(flag, word, flags) for word in value]
    if value is None or isinstance(value, bool) or value == "" or "://" in (text := str(value)):
        return value
    if use_of(flag) == "datasets" and _WEIGHT.fullmatch(text):
        return value
    on_the_hub = flag == "tokenizer_model" and flags.get("tokenizer_type") in _READS_THE_HUB
    may_be_no_path = on_the_hub or not history(flag)  # a fork's flag may take anything
    if may_be_no_path and not (text.startswith(("./", "../", "~")) or os.path.lexists(text)):
        return value
    return text if text.startswith(("/", *FOLDERS)) else str(user_path(text))


def paths_in(argv: Sequence[str]) -> Iterator[tuple[str, PathUse, str]]:
    """Yield the flag, its use and the path, for each absolute path on a command line."""
    for place, word in enumerate(argv):
        if word.startswith("--") and (use := use_of(flag := word[2:].replace("-", "_"))):
            values = itertools.takewhile(lambda text: text[:2] != "--", argv[place + 1 :])
            yield from ((flag, use, text) for text in values if text.startswith("/"))
