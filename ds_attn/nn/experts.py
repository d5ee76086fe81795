"""A mixture of SwiGLU experts on torch's grouped matmul.

Each choice of a token is a row, and rows are sorted by expert. They are many and as wide as the hidden state,
so only the two moves between tokens and rows touch them. Each move's backward pass is the other.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_attn.nn import fused


def mix_experts(hidden: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """For `[tokens, width]`, the sum of `shares[:, n]` times the output of expert `chosen[:, n]`.

    The weights are `[experts, outputs, inputs]`.
    """
    experts, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(len(order), device=order.device)
    ends = torch.searchsorted(
        experts, torch.arange(len(down), device=order.device), right=True, out_int32=True
    )
    routes = order // chosen.shape[1], torch.empty_like(order).scatter_(0, order, numbers).view(chosen.shape)

    rows = _ToRows.apply(hidden.to(gate_up.dtype), *routes)
    gated = fused.gated(F.grouped_mm(rows, gate_up.mT, offs=ends), "silu")
    # The shares apply here, where rows are narrow. The backward pass then needs no expert's output.
    gated = gated * shares.flatten().gather(0, order).to(gated.dtype).unsqueeze(1)
    return _ToTokens.apply(F.grouped_mm(gated, down.mT, offs=ends), *routes).to(hidden.dtype)


class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row, rows_of_token)
        return tokens.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
        return _ToTokens.apply(d_rows, *ctx.saved_tensors), None, None


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row, rows_of_token)
        return F.embedding_bag(rows_of_token, rows, mode="sum")

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor) -> tuple[Tensor, None, None]:
        return _ToRows.apply(d_tokens, *ctx.saved_tensors), None, None
