"""`hidden + attention(norm(hidden))`, for modules that `serves` has passed.

The norm's kernel also copies `hidden`, and a last product without bias or adapter adds itself to that copy.
Going back, the norm's kernel adds the residual's gradient.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ds_attn.backends.interface import Inputs
from ds_attn.nn.attention import Attention
from ds_attn.nn.fast import kernels
from ds_attn.nn.fast.heads import Heads
from ds_attn.nn.fast.node import Backward, Forward, Gradients, TakeEarlier, WrittenOut
from ds_attn.nn.fast.products import Products
from ds_attn.nn.norm import RmsNorm
from ds_attn.nn.positions import Positions, positions_of
from ds_attn.ops import Packing, replay
from ds_attn.ops.function import checked_call


def add_attention(
    hidden: Tensor, norm: RmsNorm, attention: Attention, position_ids: Tensor | None, packing: Packing | None
) -> Tensor:
    positions = positions_of(position_ids, hidden, attention.sequence_group, attention.settings.branches)
    tables = rotary_tables(attention, positions, hidden)
    if not turns_whole_heads(attention, tables):
        return hidden + attention(norm(hidden), position_ids, packing=packing)
    if attention.is_one_call:
        keywords = attention.call_options(hidden.device)
        keywords["packing"] = positions.packing if packing is None else packing
        return WholeAttention(norm, attention, tables, _Call(keywords))(hidden.contiguous())[0]
    q, k, v, residual = _BeforeAttention(norm, attention, tables, copies=True)(hidden.contiguous())
    return _AfterAttention(attention)(residual, attention.attend(q, k, v, positions, packing))[0]


def rotary_tables(attention: Attention, positions: Positions, hidden: Tensor) -> tuple[Tensor, Tensor]:
    if attention.rotary is not None:
        return positions.rotary_tables(attention.rotary, attention.head_dim, torch.float32)
    cos = hidden.new_ones((1, 1, attention.head_dim // 2), dtype=torch.float32)
    return cos, torch.zeros_like(cos)


def turns_whole_heads(attention: Attention, tables: Sequence[Tensor]) -> bool:
    """The kernel can turn no part of one."""
    return 2 * tables[0].shape[2] == attention.head_dim


class _BeforeAttention(WrittenOut):
    """From hidden states to queries, keys, values and the residual, which is their copy or themselves."""

    def __init__(self, norm: RmsNorm, attention: Attention, tables: Sequence[Tensor], copies: bool) -> None:
        (cos, sin), self.copies = tables, copies
        self.norm, self.products = norm.kernel_arguments(), Products(attention.qkv_proj)
        self.counts, self.head_dim = (attention.num_heads, attention.num_kv_heads), attention.head_dim
        q_norm, k_norm = attention.q_norm, attention.k_norm
        weights: list[Tensor] = []
        settings = 0.0, 0.0
        if q_norm is not None and k_norm is not None:
            weights, settings = [q_norm.weight, k_norm.weight], (q_norm.eps, float(q_norm.zero_centered))
        self.heads = Heads(self.counts, (cos.contiguous(), sin.contiguous()), weights, *settings)
        self.has_norms = bool(weights)
        self.parameters = [self.norm[0], *weights, *self.products.parameters]

    def forward(self, *inputs: Tensor) -> Forward:
        (hidden,), (heads, kv_heads) = inputs, self.counts
        residual = torch.empty_like(hidden) if self.copies else hidden
        normed = kernels.norm(hidden, *self.norm, residual if self.copies else None)
        narrow = self.products.narrow(normed)
        qkv = self.products.forward(normed, narrow)
        # The norms' backward pass needs the heads as they were. Rotation alone may overwrite them.
        turned = qkv.new_empty((len(qkv), (heads + kv_heads) * self.head_dim)) if self.has_norms else qkv
        self.heads.forward(qkv, turned)
        q, k = self._view(turned, hidden, 0, heads), self._view(turned, hidden, heads, kv_heads)
        v = self._view(qkv, hidden, heads + kv_heads, kv_heads)
        saved = hidden, self.products.kept(normed), narrow, qkv if self.has_norms else None
        return Forward((q, k, v, residual), saved)

    def _view(self, rows: Tensor, hidden: Tensor, first: int, count: int) -> Tensor:
        (batch, seq, _), width, dim = hidden.shape, rows.shape[1], self.head_dim
        return rows.as_strided((batch, seq, count, dim), (seq * width, width, dim, 1), first * dim)

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        (hidden, normed, narrow, qkv), (dq, dk, dv, d_residual) = saved, d_outputs
        d_qkv, d_head_weights = self.heads.backward(qkv, dq, dk, dv)
        d_normed, d_narrow = self.products.input_gradient(d_qkv)
        d_hidden, d_weight = kernels.norm_backward(hidden, *self.norm, d_normed, d_residual.contiguous())

        def of_parameters(take: TakeEarlier) -> Gradients:
            found = self.products.parameter_gradients(d_qkv, normed, narrow, d_narrow, take)
            return d_weight, *d_head_weights, *found

        return Backward([d_hidden], of_parameters)


class _AfterAttention(WrittenOut):
    """Adds the heads' projection to the residual. One product does so in place, and so needs a copy."""

    def __init__(self, attention: Attention) -> None:
        self.products = Products(attention.o_proj)
        self.parameters = self.products.parameters

    def forward(self, *inputs: Tensor) -> Forward:
        residual, heads = inputs
        self.shape, rows = heads.shape, heads.reshape(residual.shape[:2].numel(), -1)
        narrow = self.products.narrow(rows)
        total = residual.data if self.products.is_one_product else torch.empty_like(residual)
        saved = self.products.kept(rows), narrow
        return Forward((total,), saved, lambda: self.products.add_to_residual(rows, narrow, residual, total))

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        (rows, narrow), d_out = saved, kernels.as_rows(d_outputs[0])
        d_rows, d_narrow = self.products.input_gradient(d_out)

        def of_parameters(take: TakeEarlier) -> Gradients:
            return self.products.parameter_gradients(d_out, rows, narrow, d_narrow, take)

        return Backward([d_outputs[0], d_rows.view(self.shape)], of_parameters)


class Core(Protocol):
    """What lies between those two."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The heads, and what to save."""

    def backward(self, saved: Sequence[Any], d_heads: Tensor) -> Sequence[Tensor]: ...


class _Call:
    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        self._call, tensors = checked_call(q, k, v, self._keywords)
        heads, lse = replay.results_of(lambda: self._call.forward(Inputs(*tensors)))
        return heads, (heads, lse, *tensors)

    def backward(self, saved: Sequence[Any], d_heads: Tensor) -> Sequence[Tensor]:
        heads, lse, *tensors = saved
        return self._call.backward(Inputs(*tensors), heads, lse, d_heads, None)[:3]


class WholeAttention(WrittenOut):
    """All three as one node."""

    def __init__(self, norm: RmsNorm, attention: Attention, tables: Sequence[Tensor], core: Core) -> None:
        self.core, self.after = core, _AfterAttention(attention)
        self.before = _BeforeAttention(norm, attention, tables, copies=self.after.products.is_one_product)
        self.parameters = self.before.parameters + self.after.parameters

    def forward(self, *inputs: Tensor) -> Forward:
        (q, k, v, residual), of_before, _ = self.before.forward(*inputs)
        heads, of_core = self.core.forward(q, k, v)
        outputs, of_after, finish = self.after.forward(residual, heads)
        self.ends = len(of_before), len(of_before) + len(of_after)
        return Forward(outputs, (*of_before, *of_after, *of_core), finish)

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        first, second = self.ends
        (d_residual, d_heads), of_after = self.after.backward(saved[first:second], *d_outputs)
        d_qkv = self.core.backward(saved[second:], d_heads)
        del d_heads
        d_hidden, of_before = self.before.backward(saved[:first], *d_qkv, d_residual)
        return Backward(d_hidden, lambda take: (*of_before(take), *of_after(take)))
