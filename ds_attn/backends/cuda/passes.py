"""The forward and backward passes: allocate the results, and launch the kernels that fill them."""

import math

import torch
from torch import Tensor

from ds_attn.backends.cuda import driver
from ds_attn.backends.cuda.arguments import Call
from ds_attn.backends.cuda.prepared import Prepared, SplitBackward
from ds_attn.backends.cuda.scheduled import ScheduledKernel
from ds_attn.backends.cuda.tensor_map import addressable, strided
from ds_attn.backends.cuda.variants import ROW_PASS_THREADS, Variant
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, sink_gradient


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    prepared = Prepared.of(inputs, documents, options)
    lse = torch.empty(prepared.lse_shape, dtype=torch.float32, device=prepared.gpu.device)
    if documents.has_padding or prepared.is_empty:
        lse.fill_(-math.inf)
    if prepared.is_empty:
        return inputs.q.new_zeros(inputs.q.shape), lse
    q, k, v = _operands(inputs, options)
    out = _result_like(q, documents)
    call = prepared.call(inputs)
    call.lse = lse.data_ptr()
    if inputs.sinks is not None:
        sinks = inputs.sinks.float().contiguous()
        call.sinks = sinks.data_ptr()

    with prepared.gpu:
        prepared.forward(documents).launch(call, (q,), (k, v), (out,))
    return _unpadded(out, prepared.head_dim), lse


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
    if prepared.is_empty:
        dq, dk, dv = (tensor.new_zeros(tensor.shape) for tensor in (inputs.q, inputs.k, inputs.v))
        return Gradients(dq, dk, dv, None if inputs.sinks is None else torch.zeros_like(inputs.sinks))
    q, k, v = _operands(inputs, options)
    out, dout, lse = addressable(out), addressable(dout), lse.contiguous()
    dq = _result_like(q, documents)
    lse_log2, delta = torch.empty_like(lse), torch.empty_like(lse)
    call = prepared.call(inputs)
    call.lse, call.lse_log2, call.delta = lse.data_ptr(), lse_log2.data_ptr(), delta.data_ptr()
    if dlse is not None:
        dlse = dlse.float().contiguous()
        call.dlse = dlse.data_ptr()

    with prepared.gpu:
        kernels = prepared.backward(documents)
        if isinstance(kernels, SplitBackward):
            kernels.queries.launch(call, (q, out, dout), (k, v), (dq,))
            dk, dv = _key_gradients(kernels.keys, call, (k, v), (q, dout), documents, kernels.parts)
        else:
            dq_sum = torch.empty_like(dq, dtype=torch.float32)
            call.dq_sum = dq_sum.data_ptr()
            _row_pass(prepared, kernels.prepare, call, out, dout)
            dk, dv = _key_gradients(kernels.keys, call, (k, v), (q, dout), documents)
            _row_pass(prepared, kernels.finish, call, dq)

    if options.scale <= 0:
        dq *= _sign(options.scale)
    dsinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, delta)
    head_dim = prepared.head_dim
    return Gradients(_unpadded(dq, head_dim), _unpadded(dk, head_dim), _unpadded(dv, head_dim), dsinks)


def _key_gradients(
    kernel: ScheduledKernel,
    call: Call,
    resident: tuple[Tensor, Tensor],
    streamed: tuple[Tensor, Tensor],
    documents: Documents,
    parts: int = 1,
) -> tuple[Tensor, Tensor]:
    like = resident[0]
    if parts > 1:
        *tokens, heads, dim = like.shape
        like = like[..., :1, :].expand(*tokens, heads * parts, dim)
    dk, dv = results = _result_like(like, documents), _result_like(like, documents)
    kernel.launch(call, resident, streamed, results)
    if parts > 1:
        dk, dv = (result.unflatten(-2, (-1, parts)).sum(-2, dtype=like.dtype) for result in results)
    return dk, dv


def _row_pass(prepared: Prepared, variant: Variant, call: Call, *tensors: Tensor) -> None:
    gpu, (batch, heads, q_len) = prepared.gpu, prepared.lse_shape
    blocks = batch * heads * -(-q_len * (prepared.head_dim // 8) // ROW_PASS_THREADS)
    arguments = [*map(strided, tensors), bytes(call)]
    driver.launch(gpu.function(variant), blocks, ROW_PASS_THREADS, 0, gpu.stream(), *arguments)


def _operands(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    # The kernels take a row's maximum before they scale it, so q carries the scale's sign.
    q = inputs.q if options.scale > 0 else inputs.q * _sign(options.scale)
    return addressable(q), addressable(inputs.k), addressable(inputs.v)


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _result_like(tensor: Tensor, documents: Documents) -> Tensor:
    """The kernels write every token of every document, and no others."""
    result = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    return result.zero_() if documents.has_padding else result


def _unpadded(tensor: Tensor, head_dim: int) -> Tensor:
    return tensor if head_dim % 8 == 0 else tensor[..., :head_dim].contiguous()
