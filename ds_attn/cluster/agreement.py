"""Checks that all ranks were started alike. Ranks that were not would hang, or train on different things."""

import json
import logging
import platform
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from ds_attn._deepspeed import communication
from ds_attn.cluster.hosts import name_ranks, ranks_by_value
from ds_attn.cluster.joining import join_job
from ds_attn.cluster.waiting import gather_patiently
from ds_attn.config.paths import leaves
from ds_attn.errors import UsageError
from ds_attn.version import __version__

logger = logging.getLogger("ds_attn")

# These decide which collectives a rank calls, so no job can run with two values.
_SHAPING_KEYS = (
    "zero_optimization.stage",
    "gradient_accumulation_steps",
    "fp16.enabled",
    "bf16.enabled",
    "ds_attn.schedule",
    "ds_attn.chunks_per_rank",
    "ds_attn.tensor_parallel_size",
    "ds_attn.sequence_parallel_size",
    "ds_attn.context_parallel_size",
    "ds_attn.checkpoint_format",
)
# Programs often give these to one rank alone, or a value to each.
_PER_RANK_WORDS = {
    "tensorboard",
    "wandb",
    "comet",
    "csv_monitor",
    "flops_profiler",
    "comms_logger",
    "steps_per_print",
    "nvme_path",
    "reduce_bucket_size",
}
_UNSET = "not set"


def versions() -> dict[str, str]:
    return {
        "Python's version": ".".join(platform.python_version_tuple()[:2]),
        "ds_attn's version": __version__,
        "torch's version": str(torch.__version__),
        "DeepSpeed's version": communication.VERSION,
    }


def config_values(config: Mapping[str, Any]) -> dict[str, Any]:
    """A DeepSpeed config's values by their quoted paths, but for those that may differ between ranks."""
    shared = (leaf for leaf in leaves(config) if _PER_RANK_WORDS.isdisjoint(leaf[0].split(".")))
    return {f'"{path}"': section[key] for path, section, key in shared}


def differences(values: Mapping[str, Any]) -> dict[str, str]:
    """For each name whose value is not the same on all ranks, a sentence that says who has which."""
    written = {name: json.dumps(value, default=_as_json) for name, value in values.items()}
    everyone, seats = gather_patiently(written, "the start"), join_job().seats
    sentences = {}
    for name in dict.fromkeys(name for theirs in everyone for name in theirs):
        holders = ranks_by_value(enumerate(theirs.get(name, "null") for theirs in everyone))
        if len(holders) > 1:
            sentences[name] = f"{name} is " + ", but ".join(
                f"{_UNSET if value == 'null' else value} on {name_ranks(ranks)}"
                + (f" ({seats[ranks[0]].host})" if len(ranks) == 1 and len(seats) > 1 else "")
                for value, ranks in holders.items()
            )
    return sentences


def check_same(values: Mapping[str, Any], headline: str) -> None:
    """Raises on every rank unless all pass equal values."""
    if found := differences(values):
        raise UsageError(f"{headline}: {'; '.join(found.values())}")


def check_same_config(config: Mapping[str, Any]) -> None:
    """For a user's program, which may mean its stages to differ: refuses only what cannot run."""
    values = config_values(config)
    shaping = {f'"{key}"': values.pop(f'"{key}"', None) or None for key in _SHAPING_KEYS}  # 0 is as unset
    found = differences(versions() | values | shaping)
    if fatal := [sentence for name, sentence in found.items() if name in shaping]:
        raise UsageError(f"The ranks' configs do not fit together: {'; '.join(fatal)}")
    if found and dist.get_rank() == 0:
        logger.warning("The ranks differ: %s", "; ".join(found.values()))


def _as_json(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)
