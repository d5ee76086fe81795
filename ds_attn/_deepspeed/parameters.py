"""Read and write whole parameters, wherever ZeRO keeps their pieces.

DeepSpeed's `safe_get_full_fp32_param` family misses frozen parameters, ZeRO-0, the half-precision copy
and ZeRO-3's padding, so this file reads the private names under it.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_attn.parallel.collectives import rank_in, size_of
from ds_attn.parallel.slices import join_slices, own_slice


class Fragment(NamedTuple):
    """A run of a flattened parameter's elements, and its place in the tensor that the optimizer updates."""

    master: Tensor
    offset: int  # in the master
    start: int  # in the parameter
    length: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.length)

    @property
    def values(self) -> Tensor:
        return self.within(self.master)

    def within(self, tensor: Tensor) -> Tensor:
        """The same run as a view of a tensor that is laid out like the master, such as a moment."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.length]


def is_sharded(parameter: Tensor) -> bool:
    """Whether ZeRO-3 holds this parameter."""
    return hasattr(parameter, "ds_tensor")


def mark_split(parameter: Tensor) -> None:
    """Say that each model rank holds another part of this parameter, so that all count in the norm."""
    vars(parameter)["tensor_model_parallel"] = True


def is_split(parameter: Tensor) -> bool:
    return any(getattr(parameter, mark, False) for mark in ("tensor_model_parallel", "model_parallel"))


def full_shape(parameter: Any) -> torch.Size:
    return torch.Size(parameter.ds_shape) if is_sharded(parameter) else parameter.shape


def master_fragment(parameter: Any) -> Fragment | None:
    """This rank's part of the copy that the optimizer updates; None without a part or a copy."""
    if hasattr(parameter, "_ds_attn_fragment"):
        return parameter._ds_attn_fragment
    if (optimizer := _zero3_owner(parameter)) is not None:
        index, offset, length = optimizer.grad_position[optimizer.get_param_id(parameter)]
        start = rank_in(parameter.ds_process_group) * length
        unpadded = max(0, min(length, parameter.ds_numel - start))
        return Fragment(optimizer.fp32_partitioned_groups_flat[index], offset, start, unpadded)
    if (mapping := getattr(parameter, "_hp_mapping", None)) is not None:  # on DeepSpeed's own engine
        values = mapping.hp_fragment
        return Fragment(values, 0, mapping.lp_fragment_address.start, len(values))
    return None


def masters_of(optimizer: Any) -> list[tuple[Tensor, list[Tensor]]]:
    """Each tensor that an engine's optimizer updates, with the parameters that it stands for on any rank."""
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):  # ZeRO-3
        return list(zip(optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True))
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    if groups := _flattened_groups(optimizer):
        return list(zip(masters, groups, strict=True))
    halves = [half for group in getattr(optimizer, "fp16_groups", ()) for half in group]
    return [(master, [half]) for master, half in zip(masters, halves or masters, strict=True)]


def _flattened_groups(optimizer: Any) -> list[list[Tensor]]:
    return getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", [])


def link_masters(optimizer: Any) -> None:
    """Note each parameter's fragment. DeepSpeed's map forgets that "round_robin_gradients" moves them."""
    for index, (master, parameters) in enumerate(masters_of(optimizer)):
        group = optimizer.real_dp_process_group[index] if _flattened_groups(optimizer) else None
        low = rank_in(group) * master.numel()
        for parameter in parameters:
            if parameter is not master and not is_sharded(parameter):
                start = 0 if group is None else int(parameter.storage_offset())
                stop = start + parameter.numel()
                begin, end = max(start, low), min(stop, low + master.numel())
                fragment = Fragment(master, begin - low, begin - start, end - begin) if end > begin else None
                is_cut = stop > start and start // master.numel() != (stop - 1) // master.numel()
                vars(parameter).update(
                    _ds_attn_fragment=fragment, _ds_attn_cut_over=group if is_cut else None
                )


def cut_over(parameter: Any) -> ProcessGroup | None:
    """The group over which a parameter's master is cut, or None if one rank has all of it."""
    group = parameter.ds_process_group if is_sharded(parameter) else vars(parameter).get("_ds_attn_cut_over")
    return group if size_of(group) > 1 else None


def forget_masters(model: torch.nn.Module) -> None:
    """Drop the parameters' links to the masters of an engine that is no longer this model's."""
    for parameter in model.parameters():
        for link in ("_ds_attn_fragment", "_ds_attn_cut_over", "_hp_mapping", "_dp_group"):
            vars(parameter).pop(link, None)


@torch.no_grad()
def read_parameter(parameter: Any) -> Tensor:
    """A copy of the whole parameter, from the fp32 master if there is one. Every replica must call it."""
    if (optimizer := _zero3_owner(parameter)) is not None:
        return optimizer.get_full_hp_param(parameter).clone()
    if is_sharded(parameter):
        piece = parameter.ds_tensor.to(parameter.device, copy=True)
        return join_slices(piece, full_shape(parameter), parameter.ds_process_group)
    fragment = master_fragment(parameter)
    if not hasattr(parameter, "_dp_group"):
        return (parameter if fragment is None else fragment.values.view(parameter.shape)).clone()
    whole = torch.zeros(parameter.numel(), dtype=torch.float32, device=parameter.device)
    if fragment is not None:
        whole[fragment.span] = fragment.values
    dist.all_reduce(whole, group=parameter._dp_group)
    return whole.view(parameter.shape)


@torch.no_grad()
def write_parameter(parameter: Any, value: Tensor) -> None:
    """Set a parameter and its fp32 master. Every replica passes the same whole value."""
    if value.shape != full_shape(parameter):
        raise ValueError(f"the parameter has shape {list(full_shape(parameter))}, not {list(value.shape)}")
    if is_sharded(parameter):
        piece = own_slice(value, parameter.ds_process_group)
        parameter.ds_tensor.copy_(piece)
        if (optimizer := _zero3_owner(parameter)) is not None:
            optimizer.set_local_hp_param(piece, parameter)
    elif (fragment := master_fragment(parameter)) is not None:
        fragment.values.copy_(value.reshape(-1)[fragment.span])
    if parameter.shape == value.shape:  # always, unless ZeRO-3 has released it
        parameter.data.copy_(value)


def _zero3_owner(parameter: Any) -> Any:
    optimizer = getattr(parameter, "_z3_optimizer", None)
    owned = optimizer is not None and optimizer.get_param_id(parameter) in optimizer.grad_position
    return optimizer if owned else None
