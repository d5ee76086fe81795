"""Parameters that several stages hold: each copy must take the sum of all their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.pipe import TiedLayerSpec
from torch import nn
from torch.distributed import ProcessGroup

from ds_attn._deepspeed.parameters import is_sharded
from ds_attn._deepspeed.pipeline_module import StockModule


class Tie(NamedTuple):
    name: str
    parameter: nn.Parameter
    group: ProcessGroup  # one rank of each stage that holds it
    key: str  # the same on all of them, which the name need not be


def find_ties(module: StockModule, device: torch.device) -> list[Tie]:
    """This rank's tied parameters, made equal, in an order that all stages share. Collective.

    On one stage, layers with one key are one module, so all of its parameters are tied, and not only
    those in `tied_weight_attr`. So is a parameter that ready-made layers of different stages share.
    """
    holders: dict[Any, set[int]] = {}
    for index, spec in enumerate(module.layer_specs):
        shared = spec.parameters() if isinstance(spec, nn.Module) else ()
        for key in [spec.key] if isinstance(spec, TiedLayerSpec) else shared:
            holders.setdefault(key, set()).add(module.stage_owner(index))
    groups = {
        stages: dist.new_subgroups_by_enumeration(
            [[ranks[stage] for stage in stages] for ranks in module.pipelines]
        )[0]
        for stages in sorted({tuple(sorted(stages)) for stages in holders.values() if len(stages) > 1})
    }
    names = {parameter: name for name, parameter in module.named_parameters()}
    ties = []
    for number, (key, stages) in enumerate(holders.items()):
        if len(stages) > 1 and module.stage_id in stages:
            parameters = [key] if isinstance(key, nn.Parameter) else module.tied_modules[key].parameters()
            for index, parameter in enumerate(parameters):
                vars(parameter)["ds_pipe_replicated"] = module.stage_id != min(stages)
                ties.append(
                    Tie(names[parameter], parameter, groups[tuple(sorted(stages))], f"{number}.{index}")
                )
    make_copies_equal(ties, device)
    return ties


@torch.no_grad()
def make_copies_equal(ties: Sequence[Tie], device: torch.device) -> None:
    """Give each copy the first stage's value, and check that all are trained or none."""
    for name, parameter, group, _ in ties:
        trained = torch.tensor(int(parameter.requires_grad), device=device)
        dist.all_reduce(trained, group=group)
        if int(trained) not in (0, dist.get_world_size(group)):
            raise ValueError(
                f"the tied parameter {name} is frozen on some stages only: freeze it on all or none"
            )
        held = vars(parameter)["ds_tensor"] if is_sharded(parameter) else parameter.data
        value = held.to(device).contiguous()
        dist.broadcast(value, group=group, group_src=0)
        held.copy_(value)
