"""The norm's kernels as a node of their own, for norms outside the written-out layers."""

from typing import Any

import torch
from torch import Tensor

from ds_attn.nn.fast import kernels


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.eps, ctx.offset = eps, offset
        ctx.save_for_backward(hidden, weight)
        return kernels.norm(hidden, weight, eps, offset, None).view(hidden.shape).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        given = hidden.contiguous(), weight, ctx.eps, ctx.offset, d_normed.contiguous()
        return *kernels.norm_backward(*given, None), None, None
