"""The inputs for the first example of docs/functions.md."""

import random


def numbers(n: int) -> list[float]:
    return [random.random() for _ in range(n)]
