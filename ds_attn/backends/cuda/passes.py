"""The forward and backward passes: allocate the results, and launch the kernels that fill them.

Each runs for every layer and micro-batch, so whatever can be worked out once is in `Prepared`.
"""

import math
from ctypes import c_uint32, sizeof

import torch
from torch import Tensor

from ds_attn.backends.cuda.arguments import DqSum, Progress
from ds_attn.backends.cuda.prepared import Prepared
from ds_attn.backends.cuda.tensor_map import ALIGNMENT, addressable
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, sink_gradient

_CONTIGUOUS = torch.contiguous_format


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    prepared = Prepared.of(inputs, documents, options)
    q, k, v = inputs.q.data_ptr(), inputs.k.data_ptr(), inputs.v.data_ptr()
    if not prepared.is_regular or (q | k | v) % ALIGNMENT:
        return _irregular_forward(prepared, inputs, documents, options)

    out = torch.empty_like(inputs.q, memory_format=_CONTIGUOUS)
    lse = prepared.new_lse()
    if documents.has_padding:  # the kernels write every token of every document, and no others
        out.zero_()
        lse.fill_(-math.inf)
    call = prepared.call(inputs)
    call.lse = lse.data_ptr()
    if inputs.sinks is not None:
        sinks = inputs.sinks.float().contiguous()
        call.sinks = sinks.data_ptr()
    with prepared.gpu as stream:
        prepared.forward(documents).launch(stream, call, q, k, v, out.data_ptr())
    return out, lse


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    prepared = Prepared.of(inputs, documents, options)
    q, k, v = inputs.q.data_ptr(), inputs.k.data_ptr(), inputs.v.data_ptr()
    o, do = out.data_ptr(), dout.data_ptr()
    kernels = prepared.backward(documents, out, dout) if prepared.is_regular else None
    if kernels is None or (q | k | v | o | do) % ALIGNMENT:
        return _irregular_backward(prepared, inputs, documents, options, out, lse, dout, dlse)

    keys = inputs.k if kernels.parts == 1 else _with_more_heads(inputs.k, kernels.parts)
    dq = torch.empty_like(inputs.q, memory_format=_CONTIGUOUS)
    dk = torch.empty_like(keys, memory_format=_CONTIGUOUS)
    dv = torch.empty_like(dk)
    if documents.has_padding:
        torch._foreach_zero_([dq, dk, dv])
    lse = lse.contiguous()
    statistics = prepared.new_statistics()
    call = prepared.call(inputs)
    call.lse, call.lse_log2 = lse.data_ptr(), statistics.data_ptr()
    call.delta = call.lse_log2 + lse.nbytes
    if dlse is not None:
        dlse = dlse.float().contiguous()
        call.dlse = dlse.data_ptr()

    if kernels.dq_sum is not None:
        call.dq_sum = kernels.dq_sum
        call.dq_sum.out.data, call.dq_sum.dout.data = o, do
        _workspace = _new_workspace(call.dq_sum, dq, len(documents.row) * keys.shape[-2])

    with prepared.gpu as stream:
        if kernels.queries is not None:
            kernels.queries.launch(stream, call, q, o, do, k, v, dq.data_ptr())
        kernels.keys.launch(stream, call, k, v, q, do, dk.data_ptr(), dv.data_ptr())

    if kernels.parts > 1:
        dk, dv = (parts.unflatten(-2, (-1, kernels.parts)).sum(-2, dtype=dq.dtype) for parts in (dk, dv))
    dsinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, statistics[1])
    return Gradients(dq, dk, dv, dsinks)


def _new_workspace(dq_sum: DqSum, dq: Tensor, document_units: int) -> tuple[Tensor, Tensor]:
    """Points the fused kernel at it and at `dq`. Keep the result until the launch."""
    values = torch.empty_like(dq, dtype=torch.float32)
    progress_bytes = document_units * sizeof(Progress)
    counters = dq.new_zeros(progress_bytes + 3 * sizeof(c_uint32), dtype=torch.uint8)
    dq_sum.dq.data, dq_sum.values, dq_sum.progress = dq.data_ptr(), values.data_ptr(), counters.data_ptr()
    dq_sum.opening_jobs = dq_sum.progress + progress_bytes
    dq_sum.later_jobs = dq_sum.opening_jobs + sizeof(c_uint32)
    dq_sum.finishing_jobs = dq_sum.later_jobs + sizeof(c_uint32)
    return values, counters


def _irregular_forward(
    prepared: Prepared, inputs: Inputs, documents: Documents, options: Options
) -> tuple[Tensor, Tensor]:
    q = inputs.q
    if prepared.is_empty:
        return q.new_zeros(q.shape), q.new_full(prepared.lse_shape, -math.inf, dtype=torch.float32)
    out, lse = forward(*_regular(inputs, documents, options))
    return _cut_like(out, q), lse


def _irregular_backward(
    prepared: Prepared,
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    q, k, v, sinks = inputs[:4]
    if prepared.is_empty:
        dsinks = None if sinks is None else torch.zeros_like(sinks)
        return Gradients(q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), dsinks)
    regular = _regular(inputs, documents, options)
    dq, dk, dv, dsinks, _ = backward(*regular, addressable(out), lse, addressable(dout), dlse)
    if options.scale <= 0:
        dq *= _sign(options.scale)
    return Gradients(_cut_like(dq, q), _cut_like(dk, k), _cut_like(dv, v), dsinks)


def _regular(inputs: Inputs, documents: Documents, options: Options) -> tuple[Inputs, Documents, Options]:
    """The same call as the kernels can take it."""
    q = inputs.q
    if options.scale <= 0:  # the kernels take a row's maximum before they scale it
        q, options = q * _sign(options.scale), options._replace(scale=-options.scale or 1.0)
    inputs = inputs._replace(q=addressable(q), k=addressable(inputs.k), v=addressable(inputs.v))
    return inputs, documents, options


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _cut_like(result: Tensor, like: Tensor) -> Tensor:
    return (
        result
        if result.shape == like.shape
        else result[..., : like.shape[-1]].clone(memory_format=_CONTIGUOUS)
    )


def _with_more_heads(keys: Tensor, factor: int) -> Tensor:
    """For its shape only."""
    *tokens, heads, dim = keys.shape
    return keys[..., :1, :].expand(*tokens, heads * factor, dim)
