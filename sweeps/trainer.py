"""Which Megatron a run uses: the pinned wheel or a checkout, and in which image."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path

WHEEL_VERSION = "0.19.2"


@dataclass(frozen=True, kw_only=True)
class Trainer:
    checkout: str | None
    image: str | None = None
    fingerprint: str  # changes when the code does, committed or not


@functools.cache
def find_trainer(path: str | None, image: str | None = None) -> Trainer:
    if image is None:
        return _code(path)
    in_image = path is not None and Path(path).is_absolute() and not Path(path).exists()
    code = Trainer(checkout=path, fingerprint=str(path)) if in_image else _code(path)
    file = user_path(image)
    if file.exists():
        image, version = str(file), f"{file.stat().st_size} {file.stat().st_mtime}"
    elif image.endswith((".sif", ".sqsh")) and "://" not in image:
        raise UsageError(f"image: {file} does not exist.")
    else:
        version = ""
    fingerprint = hashlib.sha256(f"{code.fingerprint} {image} {version}".encode()).hexdigest()
    return Trainer(checkout=code.checkout, image=image, fingerprint=fingerprint)


def _code(path: str | None) -> Trainer:
    if path is None:
        return Trainer(checkout=None, fingerprint=f"megatron-core {WHEEL_VERSION}")
    root = user_path(path)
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
