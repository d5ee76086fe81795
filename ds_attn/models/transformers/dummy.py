"""A model of any size that runs on the CPU in a moment: its own code and shapes, with made-up weights.

A large matrix is a view of one short vector, and products with it use only a few of its rows. The results are
meaningless, but depend on the same tokens and positions as the real ones.
"""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedModel

from ds_attn.models.transformers.skeleton import (
    build_skeleton,
    initialize,
    materialize,
    own_tensors,
    replace_tensors,
)

aten = torch.ops.aten
_LARGE = 2**16  # elements
_TERMS = 16  # of each sum in a product with a large matrix
_PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}


def build_dummy(contents: Mapping[str, Any], attention: str) -> PreTrainedModel:
    model = build_skeleton(contents, attention, experts_implementation="eager").eval()
    materialize(model, model, torch.device("cpu"), stored=False)
    generator = torch.Generator().manual_seed(0)
    tensors = dict.fromkeys(tensor for module in model.modules() for _, tensor in own_tensors(module))
    made_up = {tensor: _made_up(tensor, generator) for tensor in tensors}
    # Buffers are not learnt, and some, such as a decay's table, only work with their proper values.
    buffers = {old: new.contiguous() for old, new in made_up.items() if not isinstance(old, nn.Parameter)}
    replace_tensors(model, buffers)
    initialize(model, model, set(buffers.values()))
    replace_tensors(model, made_up)
    return model


def _made_up(like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point():
        value = torch.zeros(like.shape, dtype=like.dtype)
    elif like.ndim < 2:
        value = 0.5 + torch.randn(like.shape, generator=generator) / 8
    elif _is_large(like):
        vector = torch.randn(sum(like.shape), generator=generator) / _TERMS**0.5
        value = vector.as_strided(like.shape, [1] * like.ndim)
    else:
        value = torch.randn(like.shape, generator=generator) / max(like.shape[-1], 1) ** 0.5
    return nn.Parameter(value, requires_grad=False) if isinstance(like, nn.Parameter) else value


def _is_large(weight: Tensor) -> bool:
    return weight.numel() > _LARGE and weight.ndim > 1 and min(weight.shape[-2:]) > _TERMS


class Shortcuts(TorchDispatchMode):
    """The mode that a dummy runs in. It also keeps count of what the model does."""

    def __init__(self, dummy: nn.Module) -> None:
        super().__init__()
        self._is_large = {p.untyped_storage().data_ptr(): _is_large(p) for p in dummy.parameters()}
        self.multiplications = 0  # by weights, had there been no shortcut
        self.used: set[int] = set()  # the ids of all operands
        self.ranges: list[int] = []  # the length of every `arange`

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used.update(map(id, args))
        if operator is aten.embedding.default:
            return args[0][args[1]]  # torch's own would copy the table
        if operator is aten.topk.default:
            return _fixed_choice(*args, **kwargs or {})
        if operator in _PRODUCTS:
            first = _PRODUCTS[operator]
            args = (*args[:first], *self._shortened(*args[first:]))
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket is aten.arange:
            self.ranges.append(len(result))
        return result

    def _shortened(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        kinds = [self._is_large.get(operand.untyped_storage().data_ptr()) for operand in (left, right)]
        if kinds != [None, None]:
            self.multiplications += left.numel() * right.shape[-1]
        step = max(left.shape[-1] // _TERMS, 1) if any(kinds) else 1
        return left[..., ::step], right[..., ::step, :]


def _fixed_choice(scores: Tensor, count: int, axis: int = -1, *others: Any) -> tuple[Tensor, Tensor]:
    """`topk` that prefers the last candidates, so that rounding cannot send a token to another expert."""
    preference = torch.full_like(scores, 1e4, dtype=torch.float64).cumsum(axis)
    chosen = aten.topk.default(scores + preference, count, axis, *others)[1]
    return scores.gather(axis, chosen), chosen


@contextlib.contextmanager
def without_gpu_kernels(dummy: nn.Module) -> Iterator[None]:
    """Where a package such as causal-conv1d has replaced one of the model's functions, use the original."""
    with contextlib.ExitStack() as stack:
        names = {type(module).__module__ for module in dummy.modules()}
        for source in (sys.modules[name] for name in names if name.startswith("transformers.models.")):
            for attribute, value in inspect.getmembers(source, inspect.isfunction):
                if hasattr(value, "__wrapped__") and value.__module__ == source.__name__:
                    stack.enter_context(mock.patch.object(source, attribute, value.__wrapped__))
        yield
