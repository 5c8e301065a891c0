"""Tokenizers that end each document with an end-of-text token: Hugging Face's, or plain bytes."""

import itertools
import os
from collections.abc import Iterator

from megasweep.sweeps.errors import UsageError

_BATCH = 256  # documents; the tokenizer spreads a batch over all cores


class ByteTokenizer:
    """UTF-8, with 0 for the end. It needs no download, and keeps a tiny model's embedding small."""

    vocab_size = 256

    def encode(self, texts: Iterator[str]) -> Iterator[list[int]]:
        return ([*text.encode(errors="replace"), 0] for text in texts)


class Tokenizer:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise UsageError(
                "Tokenizing needs transformers. In megasweep's source folder, run "
                '`pip install ".[data]"`.'
            ) from None
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"Cannot load the tokenizer {name!r}: {reason}\n"
                "Give --tokenizer a Hugging Face name, or a folder that holds one."
            ) from None
        ends = (self._tokenizer.eos_token_id, self._tokenizer.sep_token_id)
        self._end = [token for token in ends if token is not None][:1]
        self.vocab_size: int = len(self._tokenizer)

    def encode(self, texts: Iterator[str]) -> Iterator[list[int]]:
        while batch := list(itertools.islice(texts, _BATCH)):
            for tokens in self._tokenizer(batch, add_special_tokens=False)["input_ids"]:
                yield tokens + self._end
