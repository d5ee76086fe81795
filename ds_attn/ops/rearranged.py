"""Brings tensors into the form that backends take: a batch, with each document a run in one row."""

import numpy as np
import torch
from torch import Tensor

from ds_attn.backends.interface import Documents, Gradients, Inputs, Integers, Options, Passes
from ds_attn.ops.placement import Placement


class Batched:
    """Gives packed tensors a batch axis."""

    def __init__(self, backend: Passes) -> None:
        self._backend = backend

    def forward(self, inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
        out, lse = self._backend.forward(self._batched(inputs), documents, options)
        return out.squeeze_(0), lse

    def backward(
        self,
        inputs: Inputs,
        documents: Documents,
        options: Options,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
    ) -> Gradients:
        inputs = self._batched(inputs)
        gradients = self._backend.backward(inputs, documents, options, out[None], lse, dout[None], dlse)
        for gradient in (gradients.q, gradients.k, gradients.v):
            gradient.squeeze_(0)
        return gradients

    @staticmethod
    def _batched(inputs: Inputs) -> Inputs:
        return inputs._replace(q=inputs.q[None], k=inputs.k[None], v=inputs.v[None])


class _Moves:
    """The moves of the queries or the keys. Tokens that have holes among them stay within their row."""

    def __init__(self, order: Integers | None, flattened: bool, device: torch.device) -> None:
        self._flattened = flattened
        self._order = None if order is None else torch.as_tensor(order, device=device)
        self._inverse = None if order is None else torch.as_tensor(np.argsort(order), device=device)

    def there(self, x: Tensor) -> Tensor:
        """Rearranges `[batch, seq, ...]`."""
        if self._order is not None:
            x = x.flatten(0, 1)[self._order].view(x.shape)
        return x.flatten(0, 1)[None] if self._flattened else x

    def back(self, x: Tensor, like: Tensor) -> Tensor:
        """The inverse of `there`, into the batch and length of `like`."""
        shape = *like.shape[:2], *x.shape[2:]
        if self._inverse is not None:
            x = x.flatten(0, 1)[self._inverse]
        return x.reshape(shape)

    def of_bias(self, bias: Tensor, axis: int, batch: int, back: bool = False) -> Tensor:
        if self._order is None or bias.shape[axis] == 1:
            return bias
        by_token = bias.expand(batch, -1, -1, -1).movedim(axis, 1)
        return (self.back(by_token, by_token) if back else self.there(by_token)).movedim(1, axis)


class Rearranged:
    """Moves the tokens of documents that have holes or cross rows."""

    def __init__(self, backend: Passes, placement: Placement) -> None:
        self._backend, self._placement = backend, placement

    def forward(self, inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
        queries, _ = self._moves(inputs.q.device)
        out, lse = self._backend.forward(self._moved(inputs), documents, options)
        return queries.back(out, inputs.q).contiguous(), queries.back(lse.mT, inputs.q).mT.contiguous()

    def backward(
        self,
        inputs: Inputs,
        documents: Documents,
        options: Options,
        out: Tensor,
        lse: Tensor,
        dout: Tensor,
        dlse: Tensor | None,
    ) -> Gradients:
        queries, keys = self._moves(inputs.q.device)
        out, dout = queries.there(out).contiguous(), queries.there(dout)
        lse = queries.there(lse.mT).mT.contiguous()
        dlse = None if dlse is None else queries.there(dlse.mT).mT
        moved = self._backend.backward(self._moved(inputs), documents, options, out, lse, dout, dlse)
        dbias = moved.bias
        if dbias is not None and inputs.bias is not None:
            batch = len(inputs.q)
            dbias = queries.of_bias(keys.of_bias(dbias, 3, batch, back=True), 2, batch, back=True)
            dbias = dbias.sum_to_size(inputs.bias.shape).contiguous()
        dk, dv = keys.back(moved.k, inputs.k), keys.back(moved.v, inputs.v)
        return moved._replace(q=queries.back(moved.q, inputs.q), k=dk, v=dv, bias=dbias)

    def _moves(self, device: torch.device) -> tuple[_Moves, _Moves]:
        documents, flattened, q_order, k_order = self._placement
        return documents.plan(
            ("moves", device),
            lambda: (_Moves(q_order, flattened, device), _Moves(k_order, flattened, device)),
        )

    def _moved(self, inputs: Inputs) -> Inputs:
        queries, keys = self._moves(inputs.q.device)
        bias, batch = inputs.bias, len(inputs.q)
        if bias is not None:
            moved = keys.of_bias(queries.of_bias(bias, 2, batch), 3, batch)
            bias = moved.detach().requires_grad_(bias.requires_grad)
        return inputs._replace(
            q=queries.there(inputs.q), k=keys.there(inputs.k), v=keys.there(inputs.v), bias=bias
        )
