"""Read files however people saved them, and write files so that no reader sees half of one."""

import codecs
import contextlib
import gzip
import io
import json
import os
import zlib
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).parent.parent / "conf"
PRIMARY = "config"  # the built-in config that a composition starts from
OWN_PRIMARY = "your_config"  # stands for a user's config.yaml, which would hide behind that name
DAMAGED_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)
_SAMPLE_BYTES = 2000


def user_path(text: str | os.PathLike[str]) -> Path:
    """Make a path absolute, keeping links. Unlike Path.expanduser, this accepts `~nobody`."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def printable(text: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def decode_text(content: bytes) -> str:
    """Decode a whole file that an editor or a spreadsheet saved."""
    from charset_normalizer import from_bytes  # only here, as most commands read no user's file

    # With no sample to judge, it takes the first encoding that can decode the content. Its
    # judgement of what looks like a language takes some valid UTF-8 for cp1252.
    candidates = ["utf_8", "utf_16", "cp1252"]
    match = from_bytes(
        content, steps=1, chunk_size=0, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    encoding = "utf_8_sig" if match is None or match.encoding == "utf_8" else match.encoding
    return content.decode(encoding, errors="replace")


class _PartialGzip(gzip.GzipFile):
    """Ends where the file is cut or damaged. xopen would lose the last block before that."""

    def peek(self, size: int) -> bytes:
        with contextlib.suppress(*DAMAGED_GZIP):
            return super().peek(size)
        return b""

    def read1(self, size: int = -1) -> bytes:
        with contextlib.suppress(*DAMAGED_GZIP):
            return super().read1(size)
        return b""


def open_text(file: io.BufferedReader, *, strict: bool) -> io.TextIOWrapper:
    """Stream a file of UTF-8 or UTF-16, which may be gzipped. Line ends are left as they are.

    If `strict`, UTF-16 needs its byte order mark, and damage raises UnicodeError or one of
    DAMAGED_GZIP.
    """
    unzip = gzip.GzipFile if strict else _PartialGzip
    content = unzip(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    start = content.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif not strict and abs(even - odd) > len(start) / 4:  # ASCII in UTF-16 is half NULs
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    return io.TextIOWrapper(content, encoding, "strict" if strict else "replace", newline="")


def open_bytes(path: Path) -> io.BufferedIOBase:
    """Stream a file, which is gzipped if its name says so."""
    return gzip.GzipFile(path) if path.suffix == ".gz" else path.open("rb")


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content if isinstance(content, bytes) else printable(content).encode())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write each field, and each record of a list, on one line. Indenting is much slower."""

    def field(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    fields = ",\n".join(f" {json.dumps(key)}: {field(value)}" for key, value in content.items())
    write_atomically(path, f"{{\n{fields}\n}}\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
