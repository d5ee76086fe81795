"""DeepSpeed's `MoE` layer, which knows nothing of stages: its process groups and its checkpoints."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import groups
from torch import Tensor, nn

from ds_attn._deepspeed.optimizers import inner_optimizer
from ds_attn._deepspeed.parameters import masters_of
from ds_attn.parallel.collectives import gather_objects


def make_expert_groups(model: nn.Module, zero_stage: int, data_first: bool) -> None:
    """All ranks must make every process group, also those of a stage without such a layer."""
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    own = {(layer.ep_size, layer.enable_expert_tensor_parallelism) for layer in layers}
    for size, splits_weights in sorted(set().union(*gather_objects(own, dist.group.WORLD))):
        if zero_stage == 3:
            raise ValueError('DeepSpeed\'s MoE layer does not run under ZeRO-3: use "stage": 2')
        ranks = dist.get_world_size() // groups.mpu.get_pipe_parallel_world_size()
        if ranks % size:
            raise ValueError(
                f"an MoE layer has ep_size={size}, which must divide the {ranks} ranks of a stage"
            )
        if splits_weights:
            groups._create_expert_data_and_model_parallel(size, groups.mpu, data_first)
        else:
            groups._create_expert_and_data_parallel(size, use_data_before_expert_parallel_=data_first)


def with_expert_groups(parameters: list[Any]) -> list[dict[str, Any]]:
    """The optimizer's groups, with the trained experts in groups of their own, as ZeRO needs them."""
    given = parameters if parameters and isinstance(parameters[0], dict) else [{"params": parameters}]
    if any("moe" in group for group in given):
        return given
    named = [
        {
            "name": f"group {index}",
            **group,
            "params": [one for one in group["params"] if one.requires_grad or not is_moe_param(one)],
        }
        for index, group in enumerate(given)
    ]
    return [group for group in split_params_into_different_moe_groups_for_optimizer(named) if group["params"]]


def is_trained_expert(parameter: Tensor) -> bool:
    return parameter.requires_grad and is_moe_param(parameter)


def forget_groups(model: nn.Module) -> None:
    """A gate refuses the process group of a second engine."""
    for module in model.modules():
        if isinstance(module, MoE):
            module.deepspeed_moe.gate.ep_group = None


def spread_experts(engine: DeepSpeedEngine) -> dict[str, nn.Parameter]:
    """This rank's experts, as far as other replicas hold other ones under the same names."""
    return {
        name: parameter
        for name, parameter in engine.module.named_parameters()
        if is_moe_param(parameter) and engine.expert_parallel_group[parameter.group_name].size() > 1
    }


def save_experts(engine: DeepSpeedEngine, folder: str) -> None:
    """A stage's files come from its first replica. Without ZeRO, so does the optimizer's state."""
    if (experts := spread_experts(engine)) and (writer := _writer(engine, experts)) == engine.global_rank:
        masters, state = _unsharded_masters(engine), inner_optimizer(engine.optimizer).state
        saved = {
            name: (weight.detach().clone(), masters.get(weight), state.get(masters.get(weight, weight), {}))
            for name, weight in experts.items()
        }
        torch.save(saved, Path(folder, f"ds_attn_experts_{writer}.pt"))


@torch.no_grad()
def load_experts(engine: DeepSpeedEngine, folder: str, *, with_state: bool) -> None:
    if not (experts := spread_experts(engine)):
        return
    saved = torch.load(Path(folder, f"ds_attn_experts_{_writer(engine, experts)}.pt"), map_location="cpu")
    masters = _unsharded_masters(engine)
    for name, parameter in experts.items():
        weight, exact, state = saved[name]
        parameter.copy_(weight)
        if (master := masters.get(parameter)) is not None:
            master.copy_(weight if exact is None else exact)
        if master is not None and with_state:
            loaded = inner_optimizer(engine.optimizer).state  # the first replica's, on the right devices
            homes = {key: value.device for key, value in loaded[master].items() if isinstance(value, Tensor)}
            loaded[master] = {
                key: value.to(homes.get(key, master.device)) if isinstance(value, Tensor) else value
                for key, value in state.items()
            }


def _writer(engine: DeepSpeedEngine, experts: dict[str, nn.Parameter]) -> int:
    """The first rank that holds the same experts as this one."""
    names = {vars(parameter)["group_name"] for parameter in experts.values()}
    holders = (dist.get_process_group_ranks(engine.expert_data_parallel_group[name]) for name in names)
    return min(set.intersection(*map(set, holders)))


def _unsharded_masters(engine: DeepSpeedEngine) -> dict[Any, Tensor]:
    if engine.zero_optimization() or engine.basic_optimizer is None:
        return {}
    return {parameter: master for master, (parameter,) in masters_of(engine.optimizer)}
