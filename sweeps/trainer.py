"""Which Megatron a run uses: the pinned wheel, or a checkout."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from megasweep.sweeps.errors import UsageError

WHEEL_VERSION = "0.19.2"


@dataclass(frozen=True, kw_only=True)
class Trainer:
    checkout: str | None
    fingerprint: str  # changes when the code does, committed or not


@functools.cache
def find_trainer(path: str | None) -> Trainer:
    if path is None:
        return Trainer(checkout=None, fingerprint=f"megatron-core {WHEEL_VERSION}")
    root = Path(path).expanduser().absolute()
    if root.name == "pretrain_gpt.py":
        root = root.parent
    if not (root / "pretrain_gpt.py").is_file():
        problem = "has no pretrain_gpt.py" if root.is_dir() else "does not exist"
        raise UsageError(
            f"megatron.path: {root} {problem}. Give the root of a Megatron-LM checkout, "
            "or leave it out to use the built-in trainer."
        )
    digest = hashlib.sha256()
    for file in sorted([*root.glob("*.py"), *root.glob("megatron/**/*.py")]):
        digest.update(str(file.relative_to(root)).encode() + file.read_bytes())
    return Trainer(checkout=str(root), fingerprint=digest.hexdigest())
