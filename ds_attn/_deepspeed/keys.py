"""The keys of DeepSpeed's config that our engines leave to DeepSpeed, refuse, or cannot obey."""

import warnings

import torch.distributed as dist

from ds_attn.config.deepspeed_json import DeepSpeedJson
from ds_attn.config.paths import is_set, value_at

# With these DeepSpeed moves gradients by other means than its usual hooks, and we keep out of its way.
_OWN_WAYS = (
    "zero_optimization.zenflow",
    "zero_optimization.reflow",
    "zero_optimization.offload_optimizer.super_offload",
    "compile.deepcompile",
    "expert_parallel.enabled",
)
# DeepSpeed acts on these in `forward` and `step`, which a pipeline never calls.
_IDLE_WITH_STAGES = ("flops_profiler.enabled", "autotuning.enabled", "hybrid_engine.enabled")
# Each with the value that asks for nothing.
_NEED_STAGES = {
    "pipeline.stages": 1,
    "pipeline.activation_checkpoint_interval": 0,
    "ds_attn.schedule": "1f1b",
    "ds_attn.chunks_per_rank": 1,
    "ds_attn.boundaries": None,
}


def runs_its_own_way(config: DeepSpeedJson) -> bool:
    return any(is_set(config, path) for path in _OWN_WAYS)


def judge_keys(config: DeepSpeedJson, *, has_stages: bool) -> None:
    """Refuse what cannot run, and warn of what will do nothing."""
    if has_stages and (value_at(config, "tensor_parallel.autotp_size") or 0) > 1:
        raise ValueError(
            '"tensor_parallel.autotp_size" cannot split a PipelineModule. '
            'Use "ds_attn": {"tensor_parallel_size": ...} instead.'
        )
    if has_stages:
        for path in filter(lambda path: is_set(config, path), _IDLE_WITH_STAGES):
            warn_once(f'"{path}" will do nothing: DeepSpeed applies it only to a model without stages.')
        return
    for path, unset in _NEED_STAGES.items():
        if value_at(config, path) not in (None, "auto", unset):
            warn_once(f'"{path}" will do nothing: the model is not a PipelineModule.')
    if is_set(config, "hybrid_engine.enabled"):
        warn_once(
            '"hybrid_engine.enabled" makes DeepSpeed build an engine of its own, without our corrections.'
        )


def warn_once(message: str) -> None:
    """Once for the job, and not once for each rank."""
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=4)
