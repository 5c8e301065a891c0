"""Megatron's indexed datasets: tokens in PREFIX.bin, and where each document is in PREFIX.idx."""

import functools
import hashlib
import math
import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megasweep.sweeps.errors import UsageError
from megasweep.sweeps.files import user_path

_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, documents + 1
_TOKEN_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLES, _SAMPLE_TOKENS = 16, 2**16


@dataclass(frozen=True, kw_only=True)
class Blend:
    argv: tuple[str, ...]  # what follows --data-path
    fingerprint: str  # changes when the files do
    largest_token: int  # in an evenly spread sample of a million tokens a file
    tokens: int
    fewest_documents: int  # in one of its files


class _Sample(NamedTuple):
    digest: str
    largest_token: int
    tokens: int
    documents: int


@functools.cache
def read_blend(path: str | tuple[str, ...]) -> Blend:
    """Check `data.path`: one prefix, several, or weights and prefixes in turn."""
    words = _words(path)
    weighted = len(words) > 1 and _is_number(words[0])
    weights, names = (words[::2], words[1::2]) if weighted else ([], words)
    if not names or (weighted and len(words) % 2) or not all(map(_is_weight, weights)):
        raise UsageError(
            f"data.path={list(words)} is not a blend. "
            "Give positive weights and prefixes in turn: data.path=[0.7,web,0.3,code]."
        )
    prefixes = [dataset_prefix(name) for name in names]
    samples = [_sample(prefix) for prefix in prefixes]
    pairs = zip(weights, prefixes, strict=True)
    return Blend(
        argv=tuple(word for pair in pairs for word in pair) if weighted else tuple(prefixes),
        fingerprint=hashlib.sha256("".join(one.digest for one in samples).encode()).hexdigest(),
        largest_token=max(one.largest_token for one in samples),
        tokens=sum(one.tokens for one in samples),
        fewest_documents=min(one.documents for one in samples),
    )


def _words(path: str | tuple[str, ...]) -> list[str]:
    if not isinstance(path, str):
        return list(path)
    words = path.split()
    looks_weighted = len(words) > 1 and _is_number(words[0])  # as Megatron's scripts write a blend
    return words if looks_weighted and not is_dataset(path) else [path]


def is_dataset(name: str) -> bool:
    return os.path.isfile(f"{dataset_prefix(name)}.idx")  # noqa: PTH113  (Path raises on a long name)


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _is_weight(word: str) -> bool:
    return _is_number(word) and 0 < float(word) < math.inf


def dataset_prefix(name: str) -> str:
    return str(user_path(name)).removesuffix(".bin").removesuffix(".idx")


def _sample(prefix: str) -> _Sample:
    """The digest and the largest token come from a sample of bounded size."""
    index, tokens = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    for file in (index, tokens):
        if not file.is_file():
            nearby = sorted(path.stem for path in file.parent.glob("*.idx"))[:10]
            raise UsageError(
                f"data.path: {file} does not exist. Give the prefix of a .bin/.idx pair, which "
                "`megasweep data` makes from text."
                + (f" That folder has: {', '.join(nearby)}." if nearby else "")
            )
    token_type, expected_bytes, documents = _read_index(index)
    if (size := tokens.stat().st_size) < max(expected_bytes, 1):
        raise UsageError(
            f"data.path: {tokens} has {size} bytes, fewer than its index lists. "
            "Copy or tokenize it again."
        )
    values = np.memmap(tokens, token_type, "r", shape=size // token_type.itemsize)
    stride = max(len(values) // _SAMPLES, _SAMPLE_TOKENS)
    sample = np.concatenate(
        [values[at : at + _SAMPLE_TOKENS] for at in range(0, len(values), stride)]
    )
    digest = hashlib.sha256(f"{size} {index.stat().st_size}".encode() + sample.tobytes())
    return _Sample(digest.hexdigest(), int(sample.max()), len(values), documents)


def _read_index(index: Path) -> tuple[np.dtype[np.integer], int, int]:
    """Return the type of the tokens, the size that the .bin file must have, and its sequences."""
    try:
        with index.open("rb") as file:
            magic, _, type_code, sequences, _ = _HEADER.unpack(file.read(_HEADER.size))
            if magic == _MAGIC:
                token_type = np.dtype(_TOKEN_TYPES[type_code])
                file.seek(_HEADER.size + 4 * (sequences - 1))
                (last_length,) = struct.unpack("<i", file.read(4))
                file.seek(_HEADER.size + 4 * sequences + 8 * (sequences - 1))
                (last_offset,) = struct.unpack("<q", file.read(8))
                return token_type, last_offset + last_length * token_type.itemsize, sequences
    except (struct.error, KeyError, OverflowError, ValueError):
        pass
    raise UsageError(
        f"data.path: {index} is not a whole Megatron index. Copy or tokenize it again."
    )


def write_dataset(prefix: Path, documents: Iterable[Sequence[int]], vocab_size: int) -> list[int]:
    """Write the pair, and return the documents' lengths. On failure, an older pair is kept."""
    type_code = 8 if vocab_size <= 2**16 else 4
    token_type = np.dtype(_TOKEN_TYPES[type_code])
    tokens, index = Path(f"{prefix}.bin.partial"), Path(f"{prefix}.idx.partial")
    lengths = []
    try:
        with tokens.open("wb") as file:
            for document in documents:
                file.write(np.asarray(document, token_type).tobytes())
                lengths.append(len(document))
        offsets = np.cumsum([0, *lengths[:-1]], dtype="<i8") * token_type.itemsize
        with index.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, 1, type_code, len(lengths), len(lengths) + 1))
            file.write(np.asarray(lengths, "<i4").tobytes())
            file.write(offsets.tobytes())
            file.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())
        for partial in (tokens, index):
            partial.replace(partial.with_suffix(""))
    finally:
        tokens.unlink(missing_ok=True)
        index.unlink(missing_ok=True)
    return lengths
