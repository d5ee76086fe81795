"""A linear layer's matrix products, each of which adds its result to what is already there."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ds_attn.nn.fast.adapted_sum import add_term_and_residual
from ds_attn.nn.fast.kernels import as_rows
from ds_attn.nn.fast.node import TakeEarlier
from ds_attn.nn.linear import AdaptableLinear


class Products:
    """For one call of the layer, outside autograd. Inputs have one token a row.

    With adapters, `narrow` is the input times their As.
    """

    def __init__(self, linear: AdaptableLinear) -> None:
        own: Any = linear._parameters  # a module's attributes cost the host far more
        self.weight, self.bias, self.scale = own["weight"], own["bias"], linear.adapter_scale
        self.downs: list[Tensor] = []
        self.ups: list[Tensor] = []
        self.columns: list[slice] = []
        for name, parts in linear.adapters.items():
            self.downs.append(own[f"lora_A_{name}"])
            self.ups.append(own[f"lora_B_{name}"])
            self.columns.append(slice(sum(linear.parts[: parts.start]), sum(linear.parts[: parts.stop])))
        self.parameters = [self.weight, *([] if self.bias is None else [self.bias]), *self.downs, *self.ups]
        self.is_one_product = len(self.parameters) == 1

    def narrow(self, inputs: Tensor) -> Tensor | None:
        return torch.mm(inputs, self._all_downs.T) if self.downs else None

    def kept(self, inputs: Tensor) -> Tensor | None:
        """The inputs, if a parameter's gradient will need them."""
        return inputs if self.weight.requires_grad or self.downs else None

    def forward(self, inputs: Tensor, narrow: Tensor | None) -> Tensor:
        if narrow is None:
            return torch.nn.functional.linear(inputs, self.weight, self.bias)
        out = inputs.new_empty((len(inputs), len(self.weight)))
        if sum(map(len, self.ups)) < len(self.weight):  # some parts have no adapter
            out.zero_()
        # The thin products go first. They wait for memory, while the wide one reads their sum in passing.
        for columns, part, up in zip(self.columns, self._by_adapter(narrow), self.ups, strict=True):
            out[:, columns].addmm_(part, up.T, beta=0, alpha=self.scale)
        out.addmm_(inputs, self.weight.T)
        return out if self.bias is None else out.add_(self.bias)

    def add_to_residual(self, inputs: Tensor, narrow: Tensor | None, residual: Tensor, total: Tensor) -> None:
        """For a layer of one part. If it `is_one_product`, `total` must be a copy of the residual already."""
        residual, total = as_rows(residual), as_rows(total.data)
        if self.is_one_product:
            total.addmm_(inputs, self.weight.T)
            return
        if self.bias is None:
            torch.mm(inputs, self.weight.T, out=total)
        else:  # before the residual, against which it might be rounded away
            torch.addmm(self.bias, inputs, self.weight.T, out=total)
        if narrow is None:
            total.add_(residual)
        else:
            up = self.ups[0].contiguous() if len(self.ups) == 1 else torch.cat(self.ups, 1)
            add_term_and_residual(total, residual, narrow, up, self.scale)

    def narrow_gradient(self, d_out: Tensor) -> Tensor:
        d_narrow = d_out.new_empty((len(d_out), sum(map(len, self.downs))))
        for columns, part, up in zip(self.columns, self._by_adapter(d_narrow), self.ups, strict=True):
            part.addmm_(d_out[:, columns], up, beta=0, alpha=self.scale)
        return d_narrow

    def input_gradient(self, d_out: Tensor, d_narrow: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The gradients of the inputs and, unless the caller has it already, of `narrow`."""
        if not self.downs:
            return torch.mm(d_out, self.weight), None
        d_narrow = self.narrow_gradient(d_out) if d_narrow is None else d_narrow
        return torch.mm(d_narrow, self._all_downs).addmm_(d_out, self.weight), d_narrow

    def parameter_gradients(
        self, d_out: Tensor, inputs: Any, narrow: Any, d_narrow: Any, take: TakeEarlier
    ) -> list[Tensor | None]:
        """In the order of `parameters`. The weight's is added in place to an earlier one that it can take."""
        found: list[Tensor | None] = [None]
        if self.weight.requires_grad and inputs is not None:
            earlier = take(self.weight)
            found[0] = torch.mm(d_out.T, inputs) if earlier is None else earlier.addmm_(d_out.T, inputs)
        if self.bias is not None:
            found.append(d_out.sum(0) if self.bias.requires_grad else None)
        if self.downs:
            found += [*self.down_gradients(d_narrow, inputs), *self.up_gradients(d_out, narrow)]
        return found

    def down_gradients(self, d_narrow: Tensor, inputs: Tensor) -> tuple[Tensor, ...]:
        return torch.mm(d_narrow.T, inputs).split_with_sizes([len(down) for down in self.downs])

    def up_gradients(self, d_out: Tensor, narrow: Tensor) -> list[Tensor]:
        return [
            torch.empty_like(up).addmm_(d_out[:, columns].T, part, beta=0, alpha=self.scale)
            for columns, part, up in zip(self.columns, self._by_adapter(narrow), self.ups, strict=True)
        ]

    @cached_property
    def _all_downs(self) -> Tensor:
        return self.downs[0] if len(self.downs) == 1 else torch.cat(self.downs)

    def _by_adapter(self, narrow: Tensor) -> list[Tensor]:
        return list(narrow.split([len(down) for down in self.downs], 1))
