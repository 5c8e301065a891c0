"""A user's function, as far as it can be known without importing it."""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from megasweep.sweeps.errors import UsageError, choices

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def located(key: str, reference: str) -> str:
    """With an absolute path for a file, and for a module that lies in the working directory."""
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    parts = name.split(".") + ([] if is_file else source.split("."))
    if not all(part.isidentifier() for part in parts):
        raise UsageError(f"{key}={reference} names no function. Write MODULE:NAME or FILE.py:NAME.")
    if not is_file:
        _require_name(key, source_file(source), name)
        return reference
    path = Path(source).expanduser().absolute()
    if not _text(path):
        raise UsageError(f"{key}={reference}: {path} is missing, empty or unreadable.")
    _require_name(key, path, name)
    return f"{path.resolve()}:{name}"


def source_file(source: str) -> Path | None:
    """None for a compiled module, and for one that only the ranks' interpreter has."""
    if source.endswith(".py"):
        return Path(source)
    search: list[str] | None = [str(Path.cwd()), *sys.path]
    spec = None
    for part in source.split("."):  # `importlib.util.find_spec` would import the parents
        spec = PathFinder.find_spec(part, search) if search else None
        if spec is None:
            return None
        search = _folders(spec.origin, part, search or [])
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _folders(origin: str | None, name: str, search: list[str]) -> list[str] | None:
    """Where a package's modules are. One with no origin is a namespace package."""
    if origin is None:
        return [str(Path(folder, name)) for folder in search]
    return [str(Path(origin).parent)] if Path(origin).stem == "__init__" else None


def source_digest(reference: str) -> str | None:
    """Of the function's file, and of the user's files that it imports from beside it."""
    path = source_file(reference.rpartition(":")[0])
    if path is None:
        return None
    files = [path]
    if _PACKAGE_FOLDERS.isdisjoint(path.parts) and not path.is_relative_to(
        sys.base_prefix + "/lib"
    ):
        for file in files:
            files += [other for other in _neighbours(file, _text(file)) if other not in files]
    return hashlib.sha256(b"\0".join(map(_text, files))).hexdigest()[:12]


def _text(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError):
        return b""


def _neighbours(path: Path, text: bytes) -> list[Path]:
    roots = [path.parent]
    while (roots[-1] / "__init__.py").is_file() and roots[-1].parent != roots[-1]:
        roots.append(roots[-1].parent)
    stems = (root.joinpath(*name.split(".")) for name in _imports(text) for root in roots)
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return list(dict.fromkeys(file for file in files if file.is_file()))


@functools.lru_cache(maxsize=256)
def _imports(text: bytes) -> list[str]:
    names = []
    for node in _nodes(text):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return [name for name in names if name]


def _nodes(text: bytes) -> Iterator[ast.AST]:
    """Nothing for a file that this Python cannot parse: that of the ranks may be newer."""
    try:
        return ast.walk(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError):
        return iter(())


def _require_name(key: str, path: Path | None, name: str) -> None:
    """Only where the file plainly cannot define it. Otherwise the run finds out."""
    if path is None or path.stem == "__init__":
        return
    functions = _functions_if_it_lacks(_text(path), name.partition(".")[0])
    if functions:
        raise UsageError(f"{key}: {path} has no {name}. {choices(name, functions)}")


@functools.lru_cache(maxsize=256)
def _functions_if_it_lacks(text: bytes, name: str) -> list[str]:
    nodes = list(_nodes(text))
    fields = ("id", "name", "asname")
    mentioned = {str(getattr(n, field, "")).partition(".")[0] for n in nodes for field in fields}
    if mentioned & {name, "*", "__getattr__", "globals", "exec", "setattr"} or not nodes:
        return []
    body = ast.iter_child_nodes(nodes[0])
    defined = [n.name for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    assigned = [
        target.id
        for n in ast.iter_child_nodes(nodes[0])
        for target in ast.walk(n)
        if not isinstance(n, ast.FunctionDef | ast.ClassDef)
        and isinstance(target, ast.Name)
        and isinstance(target.ctx, ast.Store)
        and target.id.islower()
    ]
    return [one for one in dict.fromkeys(defined + assigned) if not one.startswith("_")]
