"""Reads the `"sparsity"` section of a config, which has the keys of DeepSpeed's `"sparse_attention"`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ds_attn.advice import nearest
from ds_attn.ops.layout import BlockLayout


def _dense(num_heads: int, block: int = 16, different_layout_per_head: bool = False) -> None:
    """The old section's way to switch sparsity off."""


_MODES: dict[str, Callable[..., BlockLayout | None]] = {
    "dense": _dense,
    "local_strided": BlockLayout.local_strided,
    "fixed": BlockLayout.fixed,
    "bigbird": BlockLayout.bigbird,
    "longformer": BlockLayout.longformer,
    "bslongformer": BlockLayout.longformer,
    "variable": BlockLayout.variable,
}


def layout_from_section(section: Mapping[str, Any], num_heads: int) -> BlockLayout | None:
    """The layout that a `"sparsity"` section describes, or None for its mode `"dense"`.

    Keys of other modes are let through and unused, as they were in DeepSpeed, whose example lists them all.
    """
    mode = section.get("mode", "fixed")
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"sparsity has an unknown mode {mode!r}; {_suggestion(mode, list(_MODES))}")
    keys = {
        name: inspect.signature(build).parameters.keys() - {"num_heads"} for name, build in _MODES.items()
    }
    known = sorted({"mode"}.union(*keys.values()))
    for key in section:
        if key not in known:
            raise ValueError(f"sparsity has an unknown key {key!r}; {_suggestion(key, known)}")
    arguments = {key: value for key, value in section.items() if key in keys[mode]}
    if mode == "bigbird":
        arguments.setdefault("num_random_blocks", 0)  # the section's default was not the class's
    return _MODES[mode](num_heads, **arguments)


def _suggestion(word: object, valid: list[str]) -> str:
    return f"the nearest valid one is {nearest(word, valid)!r}"
