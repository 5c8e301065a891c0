"""What a plan holds, and what a sweep folder keeps of it. Plain data, written as JSON."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]


@dataclass(frozen=True, kw_only=True)
class Job:
    """One launch of Megatron."""

    id: str
    name: str
    gpus: int
    device: str
    argv: list[str]
    env: dict[str, str]
    secret_env: list[str]  # names only; the values travel in the inherited environment
    checkout: str | None
    image: str | None = None

    def flag(self, name: str) -> str | None:
        """The value that follows `name` in the arguments."""
        return self.argv[self.argv.index(name) + 1] if name in self.argv[:-1] else None


@dataclass(frozen=True, kw_only=True)
class Run(Job):
    model: str
    hardware: str
    dp: int
    tp: int
    pp: int
    sp: bool
    dtype: str
    fp8: str
    impl: str
    emulated_recipe: dict[str, Any] | None  # the recipe, where a CPU emulates it
    start: str | None  # the id of the job that makes its starting checkpoint
    settings: dict[str, Any]  # everything else that decides the result, by config key
    peak_tflops: float | None = None


@dataclass(frozen=True, kw_only=True)
class Rejected:
    model: str
    hardware: str
    gpus: int
    dp: int | None
    tp: int
    pp: int
    sp: bool
    dtype: str
    fp8: str
    impl: str
    reasons: tuple[str, ...]
