"""Records and exports PyTorch models. `description` can be imported without the framework."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "converter":
        raise AttributeError(name)
    return import_module(f"{__name__}.adapter").converter
