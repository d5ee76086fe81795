"""Host code: allocate the results and launch the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from ds_attn.backends.bias_gradient import bias_gradient, new_bias_sums
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options, sink_gradient
from ds_attn.backends.tables import DeviceTables
from ds_attn.backends.triton.backward_kernels import key_gradients, query_gradient
from ds_attn.backends.triton.forward_kernel import attend
from ds_attn.backends.triton.memory import INTERPRETED, Strided, disguise, width_of
from ds_attn.backends.triton.plan import plan
from ds_attn.backends.triton.scores import Dropout, Pairs, Scoring, Spans
from ds_attn.backends.triton.tiles import Tiles, card_of, choose
from ds_attn.backends.triton.walk import Work


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    kernels = _Kernels(inputs, documents, options)
    batch, q_len, heads, _ = inputs.q.shape
    out = kernels.new((batch, q_len, heads, inputs.v.shape[-1]))
    lse = out.new_empty((batch, heads, q_len), dtype=torch.float32)
    if documents.has_padding:
        lse.fill_(-math.inf)
    kernels.launch(attend, kernels.tiling.forward, kernels.strided(out), lse, _sinks(inputs))
    return out.to(inputs.q.dtype), lse


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    kernels = _Kernels(inputs, documents, options)
    tiling = kernels.tiling
    lse = lse.contiguous()
    dlse = None if dlse is None else dlse.contiguous()
    statistics = (lse.new_zeros if documents.has_padding else lse.new_empty)((*lse.shape, 2))
    dq, dk, dv = (kernels.strided(kernels.new(tensor.shape)) for tensor in inputs[:3])
    incoming = kernels.strided(dout)
    bias_sums = new_bias_sums(inputs, options, lse)
    dbias = _pairs(bias_sums)
    corrections, sinks = (None, None) if inputs.bias is None else (torch.empty_like(lse), _sinks(inputs))
    per_query = statistics, corrections

    kernels.launch(
        query_gradient, tiling.dq, kernels.strided(out), incoming, dq, lse, dlse, sinks, *per_query
    )
    if tiling.dv is None:
        kernels.launch(key_gradients, tiling.dk, incoming, dk, dv, dbias, *per_query)
    else:
        kernels.launch(key_gradients, tiling.dk, incoming, dk, None, dbias, *per_query)
        kernels.launch(key_gradients, tiling.dv, incoming, None, dv, None, *per_query)

    delta = statistics[..., 1]
    return Gradients(
        q=dq.data.to(inputs.q.dtype),
        k=dk.data.to(inputs.k.dtype),
        v=dv.data.to(inputs.v.dtype),
        sinks=None if inputs.sinks is None else sink_gradient(inputs.sinks, lse, delta),
        bias=bias_gradient(inputs, bias_sums, lse, dlse, delta),
    )


class _Kernels:
    """The kernels of one pass, with the arguments that they share."""

    def __init__(self, inputs: Inputs, documents: Documents, options: Options) -> None:
        q = inputs.q
        self.documents = documents
        self.options = options
        self.device = q.device
        self.heads, self.kv_heads = q.shape[2], inputs.k.shape[2]
        # The interpreter computes with NumPy, which has no bfloat16.
        self.dtype = torch.float32 if INTERPRETED and q.dtype == torch.bfloat16 else q.dtype
        self.width, self.v_width = width_of(q.shape[-1]), width_of(inputs.v.shape[-1])
        widest = max(self.width.padded, self.v_width.padded)
        self.block = options.layout.block if options.layout else None
        self.tiling = choose(card_of(q.device), q.dtype, widest, inputs.bias is not None, self.block)
        self.qkv = [self.strided(tensor) for tensor in inputs[:3]]
        self.scoring = _scoring(inputs, documents, options)

    def new(self, shape: tuple[int, ...]) -> Tensor:
        """The kernels write every token that is in a document."""
        allocate = torch.zeros if self.documents.has_padding or not self.heads else torch.empty
        return allocate(shape, dtype=self.dtype, device=self.device)

    def strided(self, tensor: Tensor) -> Strided:
        """A view that does not allow wide loads is copied: that is faster, and needs no kernel of its own."""
        *strides, last_stride = tensor.stride()
        alignment = width_of(tensor.shape[-1]).alignment
        aligned = tensor.data_ptr() % 16 == 0 and math.gcd(*strides) % alignment == 0
        if not (aligned and last_stride == 1 and tensor.dtype == self.dtype):
            tensor = tensor.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return Strided(tensor, *(disguise(stride // alignment) for stride in tensor.stride()[:3]))

    def launch(self, kernel: Any, tiles: Tiles, *tensors: Any) -> None:
        hold_keys = kernel is key_gradients
        items, *optional = plan(self.documents, self.options, tiles, hold_keys, self.device)
        lists, runs = (tables.on_current_stream() if tables else [None, None] for tables in optional)
        work = Work(*items.on_current_stream(), *lists, *runs)
        programs = len(work.items) * (self.kv_heads if hold_keys else self.heads)
        if not (programs and self.heads):
            return
        with torch.cuda.device_of(work.items):
            kernel[(programs,)](
                *self.qkv,
                *tensors,
                self.scoring,
                work,
                self.heads,
                self.heads // self.kv_heads,
                self.documents.q_len,
                WIDTH=self.width,
                V_WIDTH=self.v_width,
                HELD=tiles.held,
                STREAMED=tiles.streamed,
                TILES_PER_BLOCK=(self.block or tiles.streamed) // tiles.streamed,
                num_warps=tiles.warps,
                num_stages=tiles.stages,
            )


def _sinks(inputs: Inputs) -> Tensor | None:
    return None if inputs.sinks is None else inputs.sinks.float().contiguous()


def _scoring(inputs: Inputs, documents: Documents, options: Options) -> Scoring:
    slopes, p, spans, device = inputs.alibi_slopes, options.dropout_p, documents.spans, inputs.q.device
    # Only windows and ALiBi count a tree's positions. Without them it is a mask like any other.
    is_tree = spans is not None and spans.positions is not None
    counts_positions = is_tree and (options.left is not None or slopes is not None)

    def on_device(name: str) -> Tensor:
        table = documents.plan((__name__, name, device), lambda: DeviceTables([getattr(spans, name)], device))
        return table.on_current_stream()[0]

    return Scoring(
        scale=float(options.scale),
        softcap=None if options.softcap is None else float(options.softcap),
        slopes=slopes,
        slopes_stride=disguise(slopes.stride(0)) if slopes is not None and len(slopes) > 1 else 0,
        bias=_pairs(inputs.bias),
        dropout=Dropout(inputs.seed, int(p * 2**32), 1 / (1 - p)) if p else None,
        spans=Spans(disguise(documents.k_len), on_device("first"), on_device("end")) if spans else None,
        positions=on_device("positions") if counts_positions else None,
    )


def _pairs(tensor: Tensor | None) -> Pairs | None:
    if tensor is None:
        return None
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    row, head, query, key = (stride if size > 1 else 0 for size, stride in axes)
    return Pairs(tensor, disguise(row), disguise(head), disguise(query), key)
