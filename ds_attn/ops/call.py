"""One checked call, from the user's tensors to a backend and back. Eager and compiled code share it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_attn import backends
from ds_attn.backends.interface import Backend, Documents, Gradients, Inputs, Options
from ds_attn.ops.rearranged import Rearranged
from ds_attn.ops.spans import Placement, Spans, dense_placement

# A CUDA graph reads its plans at every replay, and nothing tells us when the graph is gone.
_captured: set[Documents] = set()


class Call(NamedTuple):
    """Everything about a call but its tensors. `inputs` always has a batch axis; packed results have none."""

    backend: Backend
    documents: Documents
    options: Options

    def forward(self, inputs: Inputs, packed: bool) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp as `[batch, heads, q]`."""
        out, lse = self.backend.forward(inputs, self.documents, self.options)
        return out.squeeze_(0) if packed else out, lse

    def backward(
        self, inputs: Inputs, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
    ) -> Gradients:
        packed = out.ndim == 3
        if packed:
            out, dout = out.unsqueeze(0), dout.unsqueeze(0)
        gradients = self.backend.backward(inputs, self.documents, self.options, out, lse, dout, dlse)
        if packed:
            for gradient in (gradients.q, gradients.k, gradients.v):
                gradient.squeeze_(0)
        return gradients


def batched(inputs: Inputs) -> Inputs:
    """With a batch axis on packed `q`, `k` and `v`."""
    q, k, v, sinks, alibi_slopes, bias, seed = inputs
    if q.ndim == 4:
        return inputs
    return Inputs(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), sinks, alibi_slopes, bias, seed)


def place(inputs: Inputs, spans: Spans | None) -> Placement:
    """Where the documents lie in these tensors. Raises if they do not fit."""
    q_shape = inputs.q.shape
    shape = q_shape[0], q_shape[1], inputs.k.shape[1]
    placement = dense_placement(*shape) if spans is None else spans.place(*shape)
    slopes, count = inputs.alibi_slopes, len(placement.documents.row)
    if slopes is not None and slopes.shape[0] not in (1, count):
        raise ValueError(f"alibi_slopes has {slopes.shape[0]} rows, but there are {count} documents")
    if placement.flattened and inputs.bias is not None:
        raise ValueError(
            "bias cannot cover a document that crosses rows of the batch: pass a batch of one row"
        )
    return placement


def prepare(inputs: Inputs, spans: Spans | None, options: Options, backend_name: str) -> Call:
    placement = place(inputs, spans)
    backend = backends.select(backend_name, inputs, options)
    if placement.flattened or placement.q_order is not None or placement.k_order is not None:
        backend = Rearranged(backend, placement)
    if inputs.q.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured.add(placement.documents)
    return Call(backend, placement.documents, options)
