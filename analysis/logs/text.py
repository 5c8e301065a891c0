"""A log's text in windows of whole lines, however the file was saved."""

import codecs
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

WINDOW_BYTES = 2**20
_KEPT_OF_A_LONG_LINE = 2**16  # at each end
_GZIP = b"\x1f\x8b\x08"
_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\([A-B0])")
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_CONFLICT_MARK = re.compile(r"^(<{7} .*|\|{7} .*|={7}|>{7} .*)\n", re.MULTILINE)


def windows(path: Path, size: int = WINDOW_BYTES) -> Iterator[str]:
    """Without colours, NULs or carriage returns. Only the last can end in half a line."""
    rest = ""
    for text in _decoded(_blocks(path, size)):
        if end := text.rfind("\n") + 1:
            yield _plain(rest + text[:end])
            rest = ""
        rest += text[end:]
        if len(rest) > 4 * _KEPT_OF_A_LONG_LINE:
            rest = f"{rest[:_KEPT_OF_A_LONG_LINE]} {rest[-_KEPT_OF_A_LONG_LINE:]}"
    yield _plain(rest)


def whole_text(path: Path, most_characters: int) -> str | None:
    text = ""
    for part in _decoded(_blocks(path, WINDOW_BYTES)):
        if len(text := text + part) > most_characters:
            return None
    return text


def looks_binary(path: Path) -> bool:
    start = next(_decoded(_blocks(path, 2**13)), "")
    return len(_CONTROLS.findall(start)) > len(start) / 50 or start.startswith("PK\x03\x04")


def _plain(text: str) -> str:
    if "\x1b" in text:
        text = _ESCAPES.sub("", text)
    return text.replace("\0", "") if "\0" in text else text  # a crash on NFS leaves runs of them


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        blocks = iter(lambda: file.read(size), b"")
        yield from _inflated(blocks, size) if file.peek(3).startswith(_GZIP) else blocks


def _inflated(blocks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The gzip module drops what it has read when a file that is still growing ends early."""
    inflater = zlib.decompressobj(_GZIP_FORMAT)
    try:
        for block in blocks:
            while inflated := inflater.decompress(block, size):
                yield inflated
                block = inflater.unconsumed_tail
                if inflater.eof:  # `cat a.gz b.gz` is a gzip file too
                    block, inflater = inflater.unused_data, zlib.decompressobj(_GZIP_FORMAT)
    except zlib.error:
        return


def _decoded(blocks: Iterable[bytes]) -> Iterator[str]:
    decoder = None
    for block in blocks:
        if decoder is None:
            characters = codecs.getincrementaldecoder(_encoding(block))(errors="replace")
            decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        yield decoder.decode(block)
    if decoder:
        yield decoder.decode(b"", final=True)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd, half = start[:2000:2].count(0), start[1:2000:2].count(0), len(start[:2000]) / 2
    if abs(even - odd) > half / 2:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


class ConflictSide:
    """One of the two files that a git merge has left in one."""

    def __init__(self, *, ours: bool) -> None:
        self._kept_after = ">" + ("<" if ours else "=")
        self._last_mark = ">"
        self.found_conflict = False

    def of(self, text: str) -> str:
        if self._last_mark == ">" and ("<" not in text or "<<<<<<< " not in text):
            return text
        kept = []
        for position, piece in enumerate(_CONFLICT_MARK.split(text)):
            if position % 2 == 0:
                kept.append(piece if self._last_mark in self._kept_after else "")
            elif piece[0] == "<" or self._last_mark != ">":
                self._last_mark = piece[0]
                self.found_conflict |= piece[0] == ">"
        return "".join(kept)
