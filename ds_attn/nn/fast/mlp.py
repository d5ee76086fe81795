"""`hidden + mlp(norm(hidden))`, for modules that `serves` has passed.

The residual travels as in attention.py.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_attn.nn.fast import HIGHEST_GATE_RANK, adapted_gate, kernels
from ds_attn.nn.fast.kernels import as_rows
from ds_attn.nn.fast.node import Backward, Forward, Gradients, TakeEarlier, WrittenOut
from ds_attn.nn.fast.products import Products
from ds_attn.nn.mlp import Mlp
from ds_attn.nn.norm import RmsNorm


def add_mlp(hidden: Tensor, norm: RmsNorm, mlp: Mlp) -> Tensor:
    return mlp_passes(hidden, norm, mlp)(hidden.contiguous())[0]


def mlp_passes(hidden: Tensor, norm: RmsNorm, mlp: Mlp) -> WrittenOut:
    up, down = Products(mlp.gate_up_proj), Products(mlp.down_proj)
    whole = (_AdaptedMlp if _AdaptedMlp.serves(up, down) else _Mlp)(norm, up, down, mlp.activation)
    if mlp.tile_tokens is not None and hidden.shape[0] * hidden.shape[1] > mlp.tile_tokens:
        return _TiledMlp(whole, mlp.tile_tokens)
    return whole


class _Mlp(WrittenOut):
    def __init__(self, norm: RmsNorm, up: Products, down: Products, activation: str) -> None:
        self.norm, self.up, self.down, self.activation = norm.kernel_arguments(), up, down, activation
        self.parameters = [self.norm[0], *up.parameters, *down.parameters]

    def forward(self, *inputs: Tensor) -> Forward:
        return self.forward_into(torch.empty_like(inputs[0]), inputs[0])

    def forward_into(self, total: Tensor, hidden: Tensor) -> Forward:
        normed = kernels.norm(hidden, *self.norm, total if self.down.is_one_product else None)
        narrow = self.up.narrow(normed)
        gate_up = self.up.forward(normed, narrow)
        gated = kernels.gate(gate_up, self.activation)
        down_narrow = self.down.narrow(gated)
        saved = hidden, self.up.kept(normed), narrow, gate_up, self.down.kept(gated), down_narrow
        return Forward((total,), saved, lambda: self.down.add_to_residual(gated, down_narrow, hidden, total))

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        (hidden, normed, narrow, gate_up, gated, down_narrow), d_out = saved, as_rows(d_outputs[0])
        d_gated, d_down_narrow = self.down.input_gradient(d_out)
        d_gate_up = kernels.gate(gate_up, self.activation, d_gated)
        del d_gated
        d_normed, d_narrow = self.up.input_gradient(d_gate_up)
        d_hidden, d_weight = kernels.norm_backward(hidden, *self.norm, d_normed, d_out)

        def of_parameters(take: TakeEarlier) -> Gradients:
            return (
                d_weight,
                *self.up.parameter_gradients(d_gate_up, normed, narrow, d_narrow, take),
                *self.down.parameter_gradients(d_out, gated, down_narrow, d_down_narrow, take),
            )

        return Backward([d_hidden], of_parameters)


class _AdaptedMlp(_Mlp):
    """The usual LoRA: frozen weights, and adapters of one rank on all three projections."""

    @staticmethod
    def serves(up: Products, down: Products) -> bool:
        if len(up.downs) != 2 or len(down.downs) != 1 or up.bias is not None or down.bias is not None:
            return False
        rank, width = down.downs[0].shape
        return (
            not (up.weight.requires_grad or down.weight.requires_grad)
            and up.columns == [slice(0, width), slice(width, 2 * width)]
            and all(matrix.shape == (width, rank) and matrix.is_contiguous() for matrix in up.ups)
            and down.downs[0].is_contiguous()
            and rank <= HIGHEST_GATE_RANK
            and width <= adapted_gate.WIDEST
        )

    def __init__(self, norm: RmsNorm, up: Products, down: Products, activation: str) -> None:
        super().__init__(norm, up, down, activation)
        self.gate = adapted_gate.AdaptedGate([*up.ups, *down.downs], up.scale, activation)

    def forward_into(self, total: Tensor, hidden: Tensor) -> Forward:
        normed = kernels.norm(hidden, *self.norm, None)
        narrow: Any = self.up.narrow(normed)
        gate_up = self.up.forward(normed, None)
        gated, down_narrow = self.gate.forward(gate_up, narrow)
        saved = hidden, normed, narrow, gate_up, down_narrow
        return Forward((total,), saved, lambda: self.down.add_to_residual(gated, down_narrow, hidden, total))

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        (hidden, normed, narrow, gate_up, down_narrow), d_out = saved, as_rows(d_outputs[0])
        d_gate_up, d_narrow, (d_gate_b, d_up_b, d_down_a) = self.gate.backward(
            gate_up, narrow, torch.mm(d_out, self.down.weight), self.down.narrow_gradient(d_out)
        )
        d_normed, _ = self.up.input_gradient(d_gate_up, d_narrow)
        d_hidden, d_weight = kernels.norm_backward(hidden, *self.norm, d_normed, d_out)

        def of_parameters(_: TakeEarlier) -> Gradients:
            of_up = None, *self.up.down_gradients(d_narrow, normed), d_gate_b, d_up_b
            return d_weight, *of_up, None, d_down_a, *self.down.up_gradients(d_out, down_narrow)

        return Backward([d_hidden], of_parameters)


class _TiledMlp(WrittenOut):
    """Saves only its input. What is wide exists for one tile at a time, and is made again going back."""

    def __init__(self, whole: _Mlp, tile_tokens: int) -> None:
        self.whole, self.tile_tokens, self.parameters = whole, tile_tokens, whole.parameters

    def forward(self, *inputs: Tensor) -> Forward:
        (hidden,) = inputs
        total = torch.empty_like(hidden)

        def finish() -> None:
            for rows, part in self._tiles(hidden, total.data):
                self.whole.forward_into(part, rows).finish()

        return Forward((total,), (hidden,), finish)

    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward:
        (hidden,) = saved
        d_hidden = torch.empty_like(hidden)
        sums = [
            torch.zeros_like(p, dtype=torch.float32) if p.requires_grad else None for p in self.parameters
        ]
        for rows, d_out, d_rows in self._tiles(hidden, d_outputs[0], d_hidden):
            (d_tile,), of_parameters = self.whole.backward(self.whole.forward_into(d_rows, rows).saved, d_out)
            d_rows.copy_(d_tile)
            for total, gradient in zip(sums, of_parameters(lambda _: None), strict=True):
                if total is not None and gradient is not None:
                    total.add_(gradient)
            del of_parameters  # it holds this tile's wide tensors
        return Backward([d_hidden], lambda _: sums)

    def _tiles(self, *tensors: Tensor) -> Any:
        return zip(*(as_rows(tensor).split(self.tile_tokens) for tensor in tensors), strict=True)
