"""Keeps accelerate, through which Trainer and TRL reach DeepSpeed, from mishandling our JSON section."""

import functools
import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from ds_attn.config.section import parse_section

_OWN_BATCHES = (
    "Trainer and accelerate give every rank a batch of its own, and ranks that share the work of one need "
    "the same. Use ds-attn train, or ds_attn.initialize with your own loop."
)
_NO_STAGES = "it is for pipeline stages, which Trainer and accelerate lack. Use ds-attn train."
_REFUSED = {
    **dict.fromkeys(
        ["tensor_parallel_size", "sequence_parallel_size", "context_parallel_size"], _OWN_BATCHES
    ),
    **dict.fromkeys(["schedule", "chunks_per_rank"], _NO_STAGES),
}


@functools.cache
def guard_section() -> None:
    """accelerate goes through the config just before it starts DeepSpeed, and fills in every "auto"."""
    if find_spec("accelerate") is None:
        return
    from accelerate.utils import DeepSpeedPlugin

    DeepSpeedPlugin.deepspeed_config_process = _guarded(DeepSpeedPlugin.deepspeed_config_process)


def _guarded(process: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(process)
    def guarded(plugin: Any, prefix: str = "", *args: Any, **kwargs: Any) -> None:
        if prefix == "ds_attn.":  # it calls itself for each section
            _check(kwargs["config"])
        else:
            process(plugin, prefix, *args, **kwargs)

    return guarded


def _check(values: Mapping[str, Any]) -> None:
    from ds_attn._deepspeed.initialize import is_initialize_ours  # only now is DeepSpeed in use

    if not is_initialize_ours():
        warnings.warn(
            'The "ds_attn" section of the DeepSpeed config does nothing here. Call ds_attn.enable() first.',
            stacklevel=1,
        )
        return
    changed = parse_section(values).model_dump(exclude_defaults=True)
    for key, reason in _REFUSED.items():
        if key in changed:
            raise ValueError(f'"ds_attn.{key}" cannot apply: {reason}')
