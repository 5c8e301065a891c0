"""OmegaConf's merging, overriding and resolving, done on plain dicts where that is the same.

Plain dicts are far cheaper. No function here changes its input, so points share
every section that they do not override. Unusual cases go to OmegaConf itself.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, cast

from hydra.core.override_parser.types import Override
from omegaconf import MISSING, DictConfig, OmegaConf

Tree = dict[str, Any]
_REFERENCE = re.compile(r"\$\{(\w+(?:\.\w+)*)\}")


def plain(config: DictConfig, *, resolve: bool = False) -> Tree:
    return cast(Tree, OmegaConf.to_container(config, resolve=resolve))


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values that are no sections, by dotted key."""
    found: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        found |= flat(value, f"{key}.") if isinstance(value, dict) else {key: value}
    return found


def value_at(tree: Tree, key: str, default: Any = None) -> Any:
    node: Any = tree
    for name in key.split("."):
        if not isinstance(node, dict) or name not in node:
            return default
        node = node[name]
    return node


def with_values(tree: Tree, values: Mapping[str, Any]) -> Tree:
    """Set values by dotted key, and add the sections that they need."""
    tree = dict(tree)
    for key, value in values.items():
        name, _, rest = key.partition(".")
        section = tree.get(name)
        if rest and isinstance(section, dict | None):
            tree[name] = with_values(section or {}, {rest: value})
        elif not rest:
            tree[name] = value
    return tree


def _is_interpolation(value: object) -> bool:
    return isinstance(value, str) and "${" in value


class _UnusualError(Exception):
    """Raised for a case that only OmegaConf itself handles."""


def merged(base: Tree, extra: Tree) -> Tree:
    try:
        return _merged(base, extra)
    except _UnusualError:
        return plain(cast(DictConfig, OmegaConf.merge(base, extra)))


def _merged(base: Tree, extra: Tree) -> Tree:
    result = dict(base)
    for key, new in extra.items():
        old = base.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            result[key] = _merged(old, new)
        elif key not in base or _simply_replaces(old, new):
            result[key] = new
        else:
            raise _UnusualError
    return result


def _simply_replaces(old: object, new: object) -> bool:
    if new == MISSING or isinstance(old, dict) or isinstance(new, dict):
        return False
    return not (isinstance(new, list) and _is_interpolation(old))


def changed_keys(base: Tree, extra: Tree) -> list[str]:
    """Return the dotted keys of `base` to which `extra` gives another value."""
    keys = []
    for key, old in base.items():
        new = extra.get(key, old)
        if isinstance(old, dict) and isinstance(new, dict):
            keys += [f"{key}.{inner}" for inner in changed_keys(old, new)]
        elif new not in (old, MISSING):
            keys.append(key)
    return keys


def assigned(tree: Tree, path: list[str], override: Override) -> Tree | None:
    """Return the tree with one plain value set, or None if the override does anything else."""
    key, *rest = path
    old = tree.get(key)
    if rest:
        new: Any = assigned(old, rest, override) if isinstance(old, dict) else None
        return None if new is None else {**tree, key: new}
    new = override.value()
    allowed = override.is_force_add() or (old is None if override.is_add() else key in tree)
    simple = not (override.is_delete() or override.package or isinstance(new, dict))
    return {**tree, key: new} if allowed and simple and _simply_replaces(old, new) else None


def interpolations(node: object) -> Iterator[str]:
    if isinstance(node, str):
        if "${" in node:
            yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from interpolations(child)


def mentioned_names(node: object) -> set[str]:
    """Return the words of the interpolations under `node`, which include the keys they read."""
    return {word for text in interpolations(node) for word in re.findall(r"[\w-]+", text)}


def _substituted(node: Any, root: Tree) -> Any:
    """Resolve plain references such as ${train.lr}. Anything else raises `_UnusualError`."""
    if isinstance(node, dict):
        return {key: _substituted(child, root) for key, child in node.items()}
    if isinstance(node, list):
        return [_substituted(child, root) for child in node]
    if not _is_interpolation(node):
        return node
    if whole := _REFERENCE.fullmatch(node):
        return _plain_value(whole[1], root)
    if "\\" in node or "${" in _REFERENCE.sub("", node):
        raise _UnusualError
    return _REFERENCE.sub(lambda found: str(_plain_value(found[1], root)), node)


def _plain_value(path: str, root: Tree) -> object:
    value: object = value_at(root, path, MISSING)
    if value == MISSING or isinstance(value, dict | list) or _is_interpolation(value):
        raise _UnusualError
    return value


class Resolver:
    """Resolves interpolations. OmegaConf gets only the hard ones, with the sections involved."""

    def __init__(self) -> None:
        self._done: dict[str, Tree] = {}
        self._resolver_cache: dict[str, Any] | None = None

    def resolved(self, tree: Tree, context: object = None) -> Tree:
        """Resolve a tree. `context` joins the cache key of a tree that reads `${hydra:}`."""
        texts = {key: found for key, node in tree.items() if (found := [*interpolations(node)])}
        if not texts:
            return tree
        with contextlib.suppress(_UnusualError):
            return {**tree, **{key: _substituted(tree[key], tree) for key in texts}}
        names = mentioned_names(texts)
        computed_key = any(re.search(r"\$\{[^}]*\$\{", t) for ts in texts.values() for t in ts)
        part = {k: v for k, v in tree.items() if computed_key or k in texts or k in names}
        key = repr((part, context if "hydra" in names else None))
        if key not in self._done:
            config = OmegaConf.create(part)
            if self._resolver_cache is not None:  # a cached resolver has one value for the sweep
                OmegaConf.set_cache(config, self._resolver_cache)
            self._done[key] = plain(config, resolve=True)
            self._resolver_cache = OmegaConf.get_cache(config)
        return {**tree, **self._done[key]}
