"""Paths as people type them, and writing files so that a reader never sees half of one."""

import json
import os
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).parent.parent / "conf"


def user_path(text: str | os.PathLike[str]) -> Path:
    """Absolute, with ~ expanded and links kept. Path.expanduser raises on `~nobody`."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def printable(text: str) -> str:
    """A path need not be valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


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
    """A line for each field, and for each record in a list. Indenting is much slower."""

    def field(value: object) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    fields = ",\n".join(f" {json.dumps(key)}: {field(value)}" for key, value in content.items())
    write_atomically(path, f"{{\n{fields}\n}}\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
