"""What runs around a model: the engine's set-up, activation checkpointing and frozen rows."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpointing import checkpoint
    from .frozen_rows import freeze_rows
    from .startup import initialize

__all__ = ["checkpoint", "freeze_rows", "initialize"]

# Imported on first use: DeepSpeed takes seconds to load, and the JSON section is read without it.
_HOMES = {"checkpoint": "checkpointing", "freeze_rows": "frozen_rows", "initialize": "startup"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
