"""All that follows from a call's documents, formats and options. Layers that agree in them share it."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from ds_attn.backends.cuda import driver, variants
from ds_attn.backends.cuda.arguments import Call, Divisor, DqSum, Pairs, Strided
from ds_attn.backends.cuda.launchers import ScheduledKernel
from ds_attn.backends.cuda.plan import KEY_TILE, group_parts, mean_reach
from ds_attn.backends.cuda.span_plan import is_trees
from ds_attn.backends.cuda.tensor_map import ALIGNMENT, ITEM_BYTES, Format
from ds_attn.backends.cuda.tiles import Geometry
from ds_attn.backends.cuda.variants import WIDEST_SUM, Features, Variant
from ds_attn.backends.interface import Documents, Inputs, Options

Allocator = Callable[[], Tensor]


class BackwardKernels(NamedTuple):
    queries: ScheduledKernel | None  # None if `keys` is fused
    keys: list[ScheduledKernel]
    results: list[Allocator]  # of dQ, dK and dV
    parts: int  # `keys` write so many heads for each key head, to be summed
    out: Strided  # without its address
    dq_sum: DqSum | None  # if fused: the strides, without any address


def is_readable(bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether the kernels can read this bias in place."""
    return bias is None or (bias.dtype in (dtype, torch.float32) and max(bias.stride()[2:]) < 2**31)


class Prepared:
    """It holds no reference to its documents, which own it, so both go when their packing does."""

    def __init__(self, inputs: Inputs, documents: Documents, options: Options) -> None:
        self._q, self._k, self._v = formats = [Format.of(tensor) for tensor in inputs[:3]]
        self._options = options
        self._dtype, self._has_batch_axis = inputs.q.dtype, inputs.q.ndim == 4
        self._features = Features.of(
            self._dtype,
            (self._q.dim, self._v.dim),
            options,
            alibi=inputs.alibi_slopes is not None,
            spans=documents.spans is not None,
            trees=is_trees(documents),
            bias_bytes=0 if inputs.bias is None else inputs.bias.itemsize,
        )
        self._constants = _constant_call(*formats, options._replace(layout=None), inputs.bias is not None)
        self._out = Format.contiguous(*self._q[:3], self._v.dim)
        self._forward: list[tuple[ScheduledKernel, int]] = []
        self._backward: dict[object, BackwardKernels | None] = {}
        self.gpu = driver.gpu_at(inputs.q.get_device())
        lse_shape = (documents.batch, self._q.heads, documents.q_len)
        self.new_out = self._result_allocator(self._out)
        self.new_lse = _allocator(lse_shape, torch.float32, self.gpu.device)
        self.new_statistics = _allocator(
            (2 if inputs.bias is None else 3, *lse_shape), torch.float32, self.gpu.device
        )
        self.is_empty = self._q.heads == 0 or not documents.q_length @ documents.k_length
        # Whether the kernels can take the call as it is.
        self.is_regular = (
            not self.is_empty
            and options.scale > 0
            and all(map(Format.is_addressable, formats))
            and is_readable(inputs.bias, self._dtype)
        )

    @staticmethod
    def of(inputs: Inputs, documents: Documents, options: Options) -> "Prepared":
        q, k, v, _, slopes, bias, _ = inputs
        formats = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()
        bias_format = None if bias is None else (bias.dtype, bias.stride())
        key = (Prepared, q.get_device(), q.dtype, formats, slopes is None, bias_format, options)
        return documents.plan(key, lambda: Prepared(inputs, documents, options))

    def call(self, inputs: Inputs) -> Call:
        """A new `Call`, with what both passes set alike."""
        call = Call.from_buffer_copy(self._constants)
        if inputs.alibi_slopes is not None:
            call.slopes = inputs.alibi_slopes.data_ptr()
            call.slopes_stride = call.heads if len(inputs.alibi_slopes) > 1 else 0
        if inputs.bias is not None:
            call.bias = Pairs.of(inputs.bias)
        if inputs.seed is not None:
            call.seed = inputs.seed.data_ptr()
        return call

    def forward(self, documents: Documents) -> list[tuple[ScheduledKernel, int]]:
        """A kernel for each slice of V's head, with the slice's offset in bytes."""
        if not self._forward:
            # Each pass loads all its choices at once, so that no later length stalls training with a compile.
            self.gpu.load(variants.forward_variants(self._features))
            far = mean_reach(documents, self._options) >= variants.FAR_FORWARD_REACH
            variant = variants.forward_variant(self._features, far)

            def of_slice(first: int) -> tuple[ScheduledKernel, int]:
                dim = min(self._v.dim - first, WIDEST_SUM)
                formats = [self._q], [self._k, self._v._replace(dim=dim)], [self._out._replace(dim=dim)]
                return self._schedule(variant, documents, formats), first * ITEM_BYTES

            self._forward = list(map(of_slice, range(0, self._v.dim, WIDEST_SUM)))
        return self._forward

    def backward(self, documents: Documents, out: Tensor, dout: Tensor) -> BackwardKernels | None:
        """None if the kernels cannot read `out` or `dout` in place."""
        key = out.stride(), dout.stride()
        if key not in self._backward:
            formats = Format.of(out), Format.of(dout)
            is_regular = all(map(Format.is_addressable, formats))
            self._backward[key] = self._choose_backward(documents, *formats) if is_regular else None
        return self._backward[key]

    def _choose_backward(self, documents: Documents, out: Format, dout: Format) -> BackwardKernels:
        q, k, v, options = self._q, self._k, self._v, self._options
        self.gpu.load(variants.backward_variants(self._features))
        far = mean_reach(documents, options) >= variants.FAR_BACKWARD_REACH
        split = variants.split_backward_variants(self._features, far)
        fused = variants.fused_backward_variants(self._features)
        parts = group_parts(documents, options, q.heads, k.heads, self.gpu.blocks(options.sm_margin))
        dq = Format.contiguous(*q[:4])
        dk, dv = (Format.contiguous(k.batch, k.tokens, k.heads * parts, dim) for dim in (k.dim, v.dim))

        # Beside parts, the workspace would outgrow an fp32 dQ.
        if fused and parts == 1 and self._should_fuse(documents):
            queries, of_keys = None, fused
            dq_sum = DqSum(dout=dout.strided(), dq=dq.strided())
        else:
            queries, of_keys = self._schedule(split[0], documents, ([q, dout, out], [k, v], [dq])), split[1:]
            dq_sum = None
        keys = [self._schedule(each, documents, ([k, v], [q, dout], [dk, dv]), parts) for each in of_keys]
        return BackwardKernels(
            queries, keys, list(map(self._result_allocator, (dq, dk, dv))), parts, out.strided(), dq_sum
        )

    def _should_fuse(self, documents: Documents) -> bool:
        options, group = self._options, self._q.heads // self._k.heads
        items_a_block = (
            documents.query_count * self._k.heads / (KEY_TILE * self.gpu.blocks(options.sm_margin))
        )
        reach = mean_reach(documents, options)
        return (
            not options.deterministic
            and self._q.dim == self._v.dim == self._features.qk_dim  # the row jobs take whole panels
            and variants.fusing_pays(self._features, options, reach, group, items_a_block)
            and bool((documents.q_length <= documents.k_length).all())  # see csrc/attention/row_jobs.cuh
        )

    def _schedule(
        self, variant: Variant, documents: Documents, formats: Sequence[Sequence[Format]], parts: int = 1
    ) -> ScheduledKernel:
        geometry = Geometry.of(variant, self._q.heads, self._k.heads, parts)
        return ScheduledKernel(self.gpu, variant, documents, self._options, geometry, formats)

    def _result_allocator(self, result: Format) -> Allocator:
        return _allocator(result[0 if self._has_batch_axis else 1 : 4], self._dtype, self.gpu.device)


@lru_cache(maxsize=256)
def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Allocator:
    """For contiguous tensors. With strides given, torch takes a third less time."""
    strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1]
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


@lru_cache(maxsize=256)
def _constant_call(q: Format, k: Format, v: Format, options: Options, has_bias: bool) -> bytes:
    logits_per_nat = 1.0 if has_bias else math.log2(math.e)  # csrc/attention/logits.cuh
    call = Call(
        heads=q.heads,
        group=Divisor.of(q.heads // k.heads),
        q_len=q.tokens,
        out_chunks=v.dim * ITEM_BYTES // ALIGNMENT,
        drop_below=int(options.dropout_p * 2**32),
        keep_scale=1 / (1 - options.dropout_p),
        scale=options.scale,
        tanh_scale=options.scale / (options.softcap or 1.0),
        unit=(options.softcap or options.scale) * logits_per_nat,
    )
    return bytes(call)
