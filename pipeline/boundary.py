"""`keep_grads`, which lets any tuple of tensors cross a stage boundary on DeepSpeed's own engine."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Tensors = TypeVar("Tensors", bound=Tensor | tuple[Any, ...] | list[Any])

_needed = True


def keep_grads(tensors: Tensors) -> Tensors:
    """Return `tensors`, tied together so that every float among them has a graph and gets a gradient.

    DeepSpeed's engine needs both of each float that crosses between stages, even of a mask that is only
    passed on. Call this on a layer's inputs and on its outputs. `ds_attn.initialize`'s engine needs
    neither, and there this does nothing.
    """
    if not (_needed and torch.is_grad_enabled()):
        return tensors
    entries = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    floats = {
        index: entry
        for index, entry in enumerate(entries)
        if isinstance(entry, Tensor) and entry.is_floating_point()
    }
    if not floats or (len(floats) == 1 and next(iter(floats.values())).requires_grad):
        return tensors
    anchor = torch.empty(0, device=next(iter(floats.values())).device, requires_grad=True)
    for index, tied in zip(floats, _TieTogether.apply(anchor, *floats.values()), strict=True):
        entries[index] = tied
    if isinstance(tensors, Tensor):
        return entries[0]
    return tensors._make(entries) if hasattr(tensors, "_make") else type(tensors)(entries)  # type: ignore[return-value]


@contextlib.contextmanager
def gradients_are_optional() -> Iterator[None]:
    """For our engine: a mask then costs no gradient, and a frozen stage no backward pass."""
    global _needed
    outer, _needed = _needed, False
    try:
        yield
    finally:
        _needed = outer


class _TieTogether(torch.autograd.Function):
    """The identity. The anchor gives every output a graph, and autograd fills absent gradients with zeros."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients
