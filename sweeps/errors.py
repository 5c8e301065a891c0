"""The error that a user can fix."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Bad usage, config or input. The message names the cause and the fix.

    >>> import megasweep
    >>> megasweep.plan("hardware=cpu", "gpus=0")
    Traceback (most recent call last):
    megasweep.sweeps.errors.UsageError: gpus=0 is not valid: it should be greater than 0.
    """


class ShownError(Exception):
    """A flag such as --cfg has been answered, and the command has nothing left to do."""


def choices(given: object, valid: Iterable[object]) -> str:
    """Return the end of an error message, which suggests the nearest valid name and lists all."""
    names = [str(name) for name in valid]
    nearest = difflib.get_close_matches(str(given).lower(), names, n=1)
    guess = f"Did you mean {nearest[0]}? " if nearest else ""
    return f"{guess}Valid choices: {', '.join(names)}."


def only_for_megatron(feature: str, workload: str) -> UsageError:
    return UsageError(f"{feature} works only with workload=megatron, not workload={workload}.")


def either(values: Iterable[object]) -> str:
    """Join the values as in `1, 2 or 4`."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last
