"""The modules that hold all of a layer's experts, in parameters of three axes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ds_attn.nn.experts import mix_experts

_ALIGNMENT = 16  # bytes. On a GPU the grouped matmul refuses any other address or width
_GROUPED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def expert_weights(module: nn.Module) -> dict[str, Tensor]:
    if "Experts" not in type(module).__name__:
        return {}
    return {name: weight for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3}


def find_swiglu_experts(dummy: nn.Module) -> set[type[nn.Module]]:
    """The classes of which every module computes what `mix_experts` does."""
    experts = [module for module in dummy.modules() if expert_weights(module)]
    return set(map(type, experts)) - {type(module) for module in experts if not _is_swiglu(module)}


def _is_swiglu(experts: nn.Module) -> bool:
    """Tried on narrow weights. Large inputs show a clamp, and training mode a dropout."""
    weights = dict(experts.named_parameters())
    if weights.keys() != {"gate_up_proj", "down_proj"} or not hasattr(experts, "has_gate"):
        return False
    count, width, inner = weights["down_proj"].shape
    if weights["gate_up_proj"].shape != (count, 2 * inner, width) or (2 * width | 2 * inner) % _ALIGNMENT:
        return False
    narrow = {"gate_up_proj": torch.randn(count, 32, 8), "down_proj": torch.randn(count, 8, 16)}
    hidden = torch.randn(3, 8) * torch.tensor([1e-2, 1, 1e3])[:, None]
    inputs = hidden, torch.tensor([0, count - 1]).repeat(3, 1), torch.rand(3, 2)
    try:
        want = torch.func.functional_call(experts.train(), narrow, inputs)
    except (RuntimeError, TypeError):  # it takes other shapes or arguments
        return False
    finally:
        experts.eval()
    got = mix_experts(*inputs, *narrow.values())
    return want.shape == got.shape and bool(((got - want).norm(dim=-1) <= 1e-4 * want.norm(dim=-1)).all())


def adapt_experts(tree: nn.Module, swiglu_experts: set[type[nn.Module]]) -> None:
    for module in tree.modules():
        if expert_weights(module):
            vars(module)["runs_as_swiglu"] = is_swiglu = type(module) in swiglu_experts  # for planning
            forward = _swiglu if is_swiglu else type(module).forward
            module.forward = functools.partial(_on_aligned_weights, forward, module)


def _on_aligned_weights(forward: Callable[..., Any], experts: Any, *args: Any, **kwargs: Any) -> Any:
    """ZeRO lays parameters end to end, so one of an odd size, such as a router's bias, shifts the rest."""
    shifted = {name: old for name, old in expert_weights(experts).items() if old.data_ptr() % _ALIGNMENT}
    experts._parameters.update({name: weight.clone() for name, weight in shifted.items()})
    try:
        return forward(experts, *args, **kwargs)
    finally:
        experts._parameters.update(shifted)


def _swiglu(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    is_old_card = hidden_states.is_cuda and torch.cuda.get_device_capability(hidden_states.device) < (8, 0)
    if is_old_card or hidden_states.dtype not in _GROUPED_DTYPES or not len(hidden_states):
        return type(experts).forward(experts, *inputs)
    return mix_experts(*inputs, experts.gate_up_proj, experts.down_proj)
