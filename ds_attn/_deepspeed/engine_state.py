"""What an engine holds on this rank, as views that a checkpoint reads and fills in place."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import Tensor, nn

from ds_attn._deepspeed.optimizers import inner_optimizer
from ds_attn._deepspeed.parameters import is_sharded, masters_of
from ds_attn.parallel.collectives import rank_in

_PROGRESS = ("global_steps", "global_samples", "skipped_steps")
# Our names for them. Under DeepSpeed 0.19, the loss scaler of ZeRO-0 lacks the last.
_LOSS_SCALE = {
    "scale": "cur_scale",
    "step": "cur_iter",
    "last_overflow_step": "last_overflow_iter",
    "overflows_left": "cur_hysteresis",
}


class Master(NamedTuple):
    """A tensor that the optimizer updates: a parameter, its fp32 copy, or a rank's part of a flat group."""

    tensor: Tensor
    parameters: list[Tensor]  # that it stands for, on any rank
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]


def masters(engine: DeepSpeedEngine) -> list[Master]:
    if engine.basic_optimizer is None:
        return []
    zero, inner = engine.optimizer, inner_optimizer(engine.optimizer)
    group_of = {tensor: group for group in inner.param_groups for tensor in group["params"]}
    found = []
    for index, (tensor, parameters) in enumerate(masters_of(zero)):
        if tensor in group_of:
            found.append(Master(tensor, parameters, inner, group_of[tensor]))
        else:  # ZeRO-3 empties the groups between steps, and may give some work to a second optimizer
            on_card = zero.offload_optimizer and zero.subgroup_to_device[index] != "cpu"
            optimizer = getattr(zero, "backup_optimizer", inner) if on_card else inner
            group = inner.param_groups[zero.sub_group_to_group_id[index]]
            found.append(Master(tensor, parameters, optimizer, group))
    return found


def own_weights(parameter: Any) -> tuple[Tensor, int]:
    """The values that the model computes with, and where they start if ZeRO-3 has left only a flat run."""
    if not is_sharded(parameter):
        return parameter.detach(), 0
    length = parameter.ds_tensor.numel()
    start = rank_in(parameter.ds_process_group) * length
    return parameter.ds_tensor.detach()[: max(parameter.ds_numel - start, 0)], start


@contextlib.contextmanager
def replacing_weights(engine: DeepSpeedEngine) -> Iterator[None]:
    """Around writes to `own_weights`, of which ZeRO-3 may have gathered copies. Collective."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()
    yield
    if hasattr(engine.optimizer, "checkpoint_event_epilogue"):
        engine.optimizer.checkpoint_event_epilogue()


def keeps_state_on_nvme(engine: DeepSpeedEngine) -> bool:
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    return any(offload is not None and offload.device == "nvme" for offload in offloads)


def expert_numbers(model: nn.Module) -> dict[nn.Module, int]:
    """Each of this rank's experts of DeepSpeed's `MoE` layers, with its number among all of the layer's."""
    return {
        expert: groups._get_expert_parallel_rank(layer.expert_group_name) * layer.num_local_experts + index
        for layer in model.modules()
        if isinstance(layer, MoE)
        for index, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts)
    }


def progress_of(engine: DeepSpeedEngine) -> dict[str, int]:
    return {name: int(getattr(engine, name)) for name in _PROGRESS}


def set_progress(engine: DeepSpeedEngine, progress: dict[str, int]) -> None:
    for name in _PROGRESS:
        setattr(engine, name, progress[name])


def loss_scale_of(engine: DeepSpeedEngine) -> dict[str, float] | None:
    """None unless it is dynamic."""
    scaler = _dynamic_scaler(engine)
    return scaler and {
        ours: getattr(scaler, theirs) for ours, theirs in _LOSS_SCALE.items() if hasattr(scaler, theirs)
    }


def set_loss_scale(engine: DeepSpeedEngine, state: dict[str, float] | None) -> None:
    if state and (scaler := _dynamic_scaler(engine)):
        for ours, theirs in _LOSS_SCALE.items():
            if ours in state and hasattr(scaler, theirs):
                setattr(scaler, theirs, state[ours])


def _dynamic_scaler(engine: DeepSpeedEngine) -> Any:
    if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
        return None
    optimizer = engine.optimizer
    return getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)
