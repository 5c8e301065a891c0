"""A file here is a dialect: some `@rule` functions. Nothing else has to know of it."""

import importlib
import pkgutil


def load_all() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
