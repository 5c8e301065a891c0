"""Whole-number helpers."""

import functools
import math

_LARGEST_TRIED = 2**20


@functools.cache
def divisors(number: int) -> list[int]:
    low = [n for n in range(1, min(math.isqrt(number), _LARGEST_TRIED) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
