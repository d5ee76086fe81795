"""The forward and backward passes: allocate the results, and launch the kernels that fill them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ds_attn.backends.cuda import driver, variants
from ds_attn.backends.cuda.arguments import Call
from ds_attn.backends.cuda.plan import Heads, mean_reach
from ds_attn.backends.cuda.scheduled import ScheduledKernel
from ds_attn.backends.cuda.tensor_map import addressable, strided
from ds_attn.backends.cuda.variants import ROW_PASS_THREADS, Features, Variant
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, sink_gradient

_LOG2_E = math.log2(math.e)


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    batch, q_len, heads, head_dim = inputs.q.shape
    if _is_empty(inputs, documents):
        return inputs.q.new_zeros(inputs.q.shape), _blank_lse(inputs.q)
    q, k, v = _operands(inputs, options)
    out = _result_like(q, documents)
    lse = _blank_lse(q) if documents.has_padding else q.new_empty((batch, heads, q_len), dtype=torch.float32)
    call = _call(inputs, options)
    call.lse = lse.data_ptr()
    if inputs.sinks is not None:
        sinks = inputs.sinks.float().contiguous()
        call.sinks = sinks.data_ptr()

    with driver.gpu_at(q.get_device()) as gpu:
        key = _plan_key("forward", inputs, options)
        kernel = documents.plan(key, lambda: _plan_forward(gpu, inputs, documents, options))
        kernel.launch(call, (q,), (k, v), (out,))
    return _cut(out, head_dim), lse


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    if _is_empty(inputs, documents):
        wanted = (inputs.q, inputs.k, inputs.v, inputs.sinks)
        return Gradients(*(tensor if tensor is None else tensor.new_zeros(tensor.shape) for tensor in wanted))
    q, k, v = _operands(inputs, options)
    out, dout, lse = addressable(out), addressable(dout), lse.contiguous()
    dq, dk, dv = (_result_like(tensor, documents) for tensor in (q, k, v))
    lse_log2, delta = torch.empty_like(lse), torch.empty_like(lse)
    call = _call(inputs, options)
    call.lse, call.lse_log2, call.delta = lse.data_ptr(), lse_log2.data_ptr(), delta.data_ptr()
    if dlse is not None:
        dlse = dlse.float().contiguous()
        call.dlse = dlse.data_ptr()

    with driver.gpu_at(q.get_device()) as gpu:
        key = _plan_key("backward", inputs, options)
        plan = documents.plan(key, lambda: _plan_backward(gpu, inputs, documents, options))
        if plan.queries is not None:
            plan.queries.launch(call, (q, out, dout), (k, v), (dq,))
            plan.keys.launch(call, (k, v), (q, dout), (dk, dv))
        else:
            prepare, finish = plan.row_passes
            dq_sum = q.new_empty(q.numel(), dtype=torch.float32)
            call.dq_sum = dq_sum.data_ptr()
            _row_pass(gpu, prepare, call, out, dout)
            plan.keys.launch(call, (k, v), (q, dout), (dk, dv))
            _row_pass(gpu, finish, call, dq)

    if options.scale <= 0:
        dq *= _sign(options.scale)
    head_dim = inputs.q.shape[3]
    dsinks = None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, delta)
    return Gradients(_cut(dq, head_dim), _cut(dk, head_dim), _cut(dv, head_dim), dsinks)


class _BackwardPlan(NamedTuple):
    keys: ScheduledKernel
    queries: ScheduledKernel | None = None  # None if `keys` is fused
    row_passes: tuple[Variant, ...] = ()


def _plan_key(name: str, inputs: Inputs, options: Options) -> tuple[object, ...]:
    q = inputs.q
    switches = (options.softcap is None, inputs.alibi_slopes is None, options.dropout_p > 0, options.deterministic)
    mask = (options.left, options.right, options.layout)
    return ("cuda", name, q.device, q.dtype, q.shape, inputs.k.shape, switches, mask)


def _features(inputs: Inputs, options: Options) -> Features:
    return Features.of(inputs.q.dtype, inputs.q.shape[3], options, inputs.alibi_slopes is not None)


def _schedule(
    gpu: driver.Gpu, variant: Variant, inputs: Inputs, documents: Documents, options: Options
) -> ScheduledKernel:
    return ScheduledKernel(gpu, variant, documents, options, Heads.of(variant, inputs.q.shape[2], inputs.k.shape[2]))


def _plan_forward(gpu: driver.Gpu, inputs: Inputs, documents: Documents, options: Options) -> ScheduledKernel:
    variant = variants.forward_variant(_features(inputs, options))
    gpu.load([variant])
    return _schedule(gpu, variant, inputs, documents, options)


def _plan_backward(gpu: driver.Gpu, inputs: Inputs, documents: Documents, options: Options) -> _BackwardPlan:
    features = _features(inputs, options)
    # Both ways are loaded at once, so that no later length stalls training with a compile.
    gpu.load(variants.backward_variants(features))
    fused = variants.fused_backward_variants(features)
    # The sum of dQ has whole panels; for other head sizes it would outgrow an fp32 dQ.
    may_fuse = fused and not options.deterministic and inputs.q.shape[3] == features.dim
    if may_fuse and mean_reach(documents, options) >= variants.FUSED_FROM_REACH:
        prepare, keys, finish = fused
        return _BackwardPlan(_schedule(gpu, keys, inputs, documents, options), row_passes=(prepare, finish))
    queries, keys = (
        _schedule(gpu, variant, inputs, documents, options) for variant in variants.split_backward_variants(features)
    )
    return _BackwardPlan(keys, queries)


def _row_pass(gpu: driver.Gpu, variant: Variant, call: Call, *tensors: Tensor) -> None:
    batch, q_len, heads, dim = tensors[0].shape
    blocks = batch * heads * -(-q_len * (dim // 8) // ROW_PASS_THREADS)
    arguments = [*map(strided, tensors), bytes(call)]
    driver.launch(gpu.function(variant), blocks, ROW_PASS_THREADS, 0, gpu.stream(), *arguments)


def _call(inputs: Inputs, options: Options) -> Call:
    _, q_len, heads, _ = inputs.q.shape
    scale = abs(options.scale) or 1.0
    call = Call(heads=heads, group=heads // inputs.k.shape[2], q_len=q_len, keep_scale=1.0, scale=scale)
    call.unit_log2 = (options.softcap or scale) * _LOG2_E
    if options.softcap is not None:
        call.tanh_scale = scale / options.softcap
    if inputs.alibi_slopes is not None:
        call.slopes = inputs.alibi_slopes.data_ptr()
        call.slopes_stride = heads if len(inputs.alibi_slopes) > 1 else 0
    if inputs.seed is not None:
        call.seed = inputs.seed.data_ptr()
        call.drop_below = int(options.dropout_p * 2**32)
        call.keep_scale = 1 / (1 - options.dropout_p)
    return call


def _operands(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    # The kernels take a row's maximum before they scale it, so q carries the scale's sign.
    q = inputs.q if options.scale > 0 else inputs.q * _sign(options.scale)
    return addressable(q), addressable(inputs.k), addressable(inputs.v)


def _sign(value: float) -> int:
    return (value > 0) - (value < 0)


def _is_empty(inputs: Inputs, documents: Documents) -> bool:
    no_pairs = documents.plan("no pairs", lambda: not (documents.q_length * documents.k_length).any())
    return no_pairs or inputs.q.numel() == 0


def _result_like(tensor: Tensor, documents: Documents) -> Tensor:
    """The kernels write every token of every document, and no others."""
    return tensor.new_zeros(tensor.shape) if documents.has_padding else tensor.new_empty(tensor.shape)


def _blank_lse(q: Tensor) -> Tensor:
    batch, q_len, heads, _ = q.shape
    return q.new_full((batch, heads, q_len), -math.inf, dtype=torch.float32)


def _cut(tensor: Tensor, head_dim: int) -> Tensor:
    return tensor if tensor.shape[3] == head_dim else tensor[..., :head_dim].contiguous()
