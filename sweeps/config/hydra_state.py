"""Hydra keeps its state in globals, which may belong to an application that calls megasweep."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime, setup_globals
from omegaconf.basecontainer import BaseContainer

_OURS: tuple[type, ...] = (version.VersionBase, JobRuntime, HydraConfig)
_RESOLVERS = ("now", "hydra", "python_version")
_lock = threading.RLock()
_depth = 0


@contextmanager
def own_hydra() -> Iterator[None]:
    """Give Hydra megasweep's state, and put the caller's back afterwards. Threads take turns."""
    global _depth
    with _lock:
        _depth += 1
        try:
            if _depth > 1:
                yield
            else:
                with _swapped():
                    yield
        finally:
            _depth -= 1


@contextmanager
def _swapped() -> Iterator[None]:
    instances, resolvers = Singleton._instances, BaseContainer._resolvers
    their_instances = {kind: instances.pop(kind) for kind in _OURS if kind in instances}
    their_resolvers = {name: resolvers[name] for name in _RESOLVERS if name in resolvers}
    try:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "megasweep")
        yield
    finally:
        for kind in _OURS:
            instances.pop(kind, None)
        for name in _RESOLVERS:
            resolvers.pop(name, None)
        instances.update(their_instances)
        resolvers.update(their_resolvers)
