"""The forward and backward passes: allocate the results, and launch the kernels that fill them.

Each runs for every layer and micro-batch, so whatever can be worked out once is in `Prepared`.
"""

import math
from ctypes import c_uint32, sizeof

import torch
from torch import Tensor

from ds_attn.backends.bias_gradient import bias_gradient, new_bias_sums
from ds_attn.backends.cuda.arguments import DqSum, Pairs, Progress
from ds_attn.backends.cuda.prepared import Prepared, is_readable
from ds_attn.backends.cuda.tensor_map import ALIGNMENT, addressable
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, sink_gradient


def forward(
    inputs: Inputs, documents: Documents, options: Options, into: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    prepared = Prepared.of(inputs, documents, options)
    q, k, v = inputs.q.data_ptr(), inputs.k.data_ptr(), inputs.v.data_ptr()
    if not prepared.is_regular or (q | k | v) % ALIGNMENT:
        return _irregular_forward(prepared, inputs, documents, options)

    out, lse = prepared.new_out() if into is None else into, prepared.new_lse()
    if documents.has_padding:  # the kernels write every token of every document, and no others
        out.zero_()
        lse.fill_(-math.inf)
    call = prepared.call(inputs)
    call.lse = lse.data_ptr()
    if inputs.sinks is not None:
        sinks = inputs.sinks.float().contiguous()
        call.sinks = sinks.data_ptr()
    with prepared.gpu as stream:
        for kernel, offset in prepared.forward(documents):
            kernel.launch(stream, call, q, k, v + offset, out.data_ptr() + offset)
    return out, lse


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    into: list[Tensor] | None = None,
) -> Gradients:
    prepared = Prepared.of(inputs, documents, options)
    q, k, v = inputs.q.data_ptr(), inputs.k.data_ptr(), inputs.v.data_ptr()
    o, do = out.data_ptr(), dout.data_ptr()
    kernels = prepared.backward(documents, out, dout) if prepared.is_regular else None
    if kernels is None or (q | k | v | o | do) % ALIGNMENT:
        return _irregular_backward(prepared, inputs, documents, options, out, lse, dout, dlse)

    direct = (into or [])[: 3 if kernels.parts == 1 else 1]
    dq, dk, dv = *direct, *[new() for new in kernels.results[len(direct) :]]
    if documents.has_padding:
        torch._foreach_zero_([dq, dk, dv])
    lse = lse.contiguous()
    statistics = prepared.new_statistics()
    call = prepared.call(inputs)
    call.lse, call.base = lse.data_ptr(), statistics.data_ptr()
    call.out = kernels.out
    call.out.data = o
    call.delta = call.base + lse.nbytes
    if dlse is not None:
        dlse = dlse.float().contiguous()
        call.dlse = dlse.data_ptr()
    if inputs.bias is not None:
        call.excess = call.delta + lse.nbytes
        if inputs.sinks is not None:
            sinks = inputs.sinks.float().contiguous()
            call.sinks = sinks.data_ptr()
        if (bias_sums := new_bias_sums(inputs, options, lse)) is not None:
            call.bias_gradient = Pairs.of(bias_sums)

    if kernels.dq_sum is not None:
        call.dq_sum = kernels.dq_sum
        call.dq_sum.dout.data = do
        _workspace = _new_workspace(call.dq_sum, dq, len(documents.row) * dk.shape[-2])

    with prepared.gpu as stream:
        if kernels.queries is not None:
            kernels.queries.launch(stream, call, q, do, o, k, v, dq.data_ptr())
        for kernel in kernels.keys:
            kernel.launch(stream, call, k, v, q, do, dk.data_ptr(), dv.data_ptr())

    if kernels.parts > 1:
        dk, dv = (
            torch.sum(torch.unflatten(parts, -2, (-1, kernels.parts)), -2, dtype=dq.dtype, out=total)
            for parts, total in zip((dk, dv), into[1:] if into else (None, None), strict=True)
        )
    dsinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, statistics[1])
    dbias = None if inputs.bias is None else bias_gradient(inputs, bias_sums, lse, dlse, statistics[1])
    return Gradients(dq, dk, dv, dsinks, dbias)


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
    if prepared.is_empty:
        return prepared.new_out().zero_(), prepared.new_lse().fill_(-math.inf)
    out, lse = forward(*_regular(inputs, documents, options))
    return _cut_like(out, inputs.v), lse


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
    q, k, v, sinks, _, bias, _ = inputs
    if prepared.is_empty:
        dsinks = None if sinks is None else torch.zeros_like(sinks)
        dbias = bias.new_zeros(bias.shape) if bias is not None and bias.requires_grad else None
        return Gradients(q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), dsinks, dbias)
    regular = _regular(inputs, documents, options)
    dq, dk, dv, dsinks, dbias = backward(*regular, addressable(out), lse, addressable(dout), dlse)
    if options.scale <= 0:
        dq *= _sign(options.scale)
    if bias is not None and dbias is not None:
        dbias = dbias.to(bias.dtype)
    return Gradients(_cut_like(dq, q), _cut_like(dk, k), _cut_like(dv, v), dsinks, dbias)


def _regular(inputs: Inputs, documents: Documents, options: Options) -> tuple[Inputs, Documents, Options]:
    """The same call as the kernels can take it."""
    q = inputs.q
    if options.scale <= 0:  # the kernels take a row's maximum before they scale it
        q, options = q * _sign(options.scale), options._replace(scale=-options.scale or 1.0)
    bias = inputs.bias
    if bias is not None and not is_readable(bias, q.dtype):
        copy = bias.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        bias = copy.requires_grad_(bias.requires_grad)
    inputs = inputs._replace(q=addressable(q), k=addressable(inputs.k), v=addressable(inputs.v), bias=bias)
    return inputs, documents, options


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _cut_like(result: Tensor, like: Tensor) -> Tensor:
    """To the head size of `like`."""
    dim = like.shape[-1]
    return (
        result if result.shape[-1] == dim else result[..., :dim].clone(memory_format=torch.contiguous_format)
    )
