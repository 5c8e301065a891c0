"""The types of config values that several sections share."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field, with_config

MAX_GPUS = 2**20
SWITCH_WORDS = {"yes": True, "on": True, "no": False, "off": False}
SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_LARGE_COUNT = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?(?:E[+-]?\d{1,2})?) ?([KMBT]?)")


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _one_or_many(value: object) -> object:
    """`2`, `[1, 2]` and YAML's `1,2` all become a sequence."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def large_count(value: object) -> int:
    """Read a number of tokens as people write it: 1e12, 1_000_000, 20B or 1.5T."""
    found = _LARGE_COUNT.fullmatch(str(value).upper())
    number = Decimal(found[1]) * SUFFIXES[found[2]] if found else Decimal(0)
    if not 0 < number < 2**63 or number % 1:
        raise ValueError("it should be a positive whole number, such as 1e12, 300M, 20B or 1.5T")
    return int(number)


Number = BeforeValidator(_not_a_flag)
Many = BeforeValidator(_one_or_many)
Positive = Annotated[int, Field(gt=0, lt=2**63), Number]
Count = Annotated[int, Field(ge=0, lt=2**63), Number]
Tokens = Annotated[int, BeforeValidator(large_count)]
Amount = Annotated[float, Field(ge=0), Number]
AboveZero = Annotated[float, Field(gt=0), Number]
Fraction = Annotated[float, Field(ge=0, lt=1), Number]
Size = Annotated[int, Field(gt=0, le=MAX_GPUS), Number]
Sizes = Annotated[tuple[Size, ...], Field(min_length=1), Many]
SizeAxis = Annotated[tuple[Size | Literal["auto"], ...], Field(min_length=1), Many]
BatchAxis = Annotated[tuple[Size | Literal["auto", "usual"], ...], Field(min_length=1), Many]
FlagAxis = Annotated[tuple[bool | Literal["auto", "usual"], ...], Field(min_length=1), Many]
Scalar = bool | int | float | str

strict = with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))


def as_switch(value: object) -> object:
    """Turn a word such as `off` into a boolean, for a setting that is known to be a switch."""
    words = SWITCH_WORDS | {"true": True, "false": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def as_typed(value: object) -> str:
    """Write a value as people type it in an override, where booleans are in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)
