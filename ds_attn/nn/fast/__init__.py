"""A decoder's layers with their backward passes written out, for a GPU.

Autograd's small steps cost a small model more time on the host than its kernels take, and each sum costs a
pass over memory. Here a layer is one or two nodes of the graph, and sums ride on the kernels that make their
terms. The modules' own `forward` is the definition: it runs wherever `serves` says that this cannot.
"""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ds_attn._deepspeed.parameters import is_sharded
from ds_attn.backends.cards import runs_kernels
from ds_attn.nn.attention import Attention
from ds_attn.nn.fused import WIDEST_ROW
from ds_attn.nn.linear import ColumnLinear, RowLinear
from ds_attn.nn.mlp import Mlp
from ds_attn.nn.norm import RmsNorm

HIGHEST_GATE_RANK = 32  # of adapters in the gate's kernels: above it their sums no longer fit in registers
_KNOWN = (Attention, Mlp, ColumnLinear, RowLinear, RmsNorm)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def serves(hidden: Tensor, norm: nn.Module, body: nn.Module) -> bool:
    """Whether `hidden + body(norm(hidden))` may be computed without calling the modules."""
    return takes(hidden) and _are_as_built([norm, body], hidden.dtype) and _fits_kernels(hidden, norm, body)


def takes(hidden: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and runs_kernels(hidden)
        and hidden.dtype in _DTYPES
        and hidden.ndim == 3
        and hidden.numel() > 0
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._are_functorch_transforms_active()
        and not torch_module._has_any_global_hook()
    )


def _are_as_built(modules: list[nn.Module | None], dtype: torch.dtype) -> bool:
    """Of our own types, whole on this rank, and with no hook that must see them called, such as ZeRO-3's."""
    for module in modules:  # the list grows as we go, which costs the host less than `modules()`
        if module is None:
            continue
        own = vars(module)
        # FSDP puts a view of its own in the place of a parameter.
        if type(module) not in _KNOWN or "forward" in own or "weight" in own or "tensor_group" in own:
            return False
        if (
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
        ):
            return False
        if own.get("adapter_dropout") and module.training:
            return False
        for parameter in own["_parameters"].values():
            if parameter is not None and (
                type(parameter) is not nn.Parameter or parameter.dtype is not dtype or is_sharded(parameter)
            ):
                return False
        modules += own["_modules"].values()
    return True


def _fits_kernels(hidden: Tensor, norm: nn.Module, body: nn.Module) -> bool:
    if norm.weight.shape != hidden.shape[2:] or hidden.shape[2] > WIDEST_ROW:
        return False
    return not isinstance(body, Attention) or body.num_heads * body.head_dim <= WIDEST_ROW
