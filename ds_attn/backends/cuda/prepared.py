"""All that follows from a call's documents, formats and options. Layers that agree in them share it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from ds_attn.backends.cuda import driver, variants
from ds_attn.backends.cuda.arguments import Call, Divisor, DqSum
from ds_attn.backends.cuda.launchers import ScheduledKernel
from ds_attn.backends.cuda.plan import KEY_TILE, Geometry, group_parts, mean_reach
from ds_attn.backends.cuda.tensor_map import Format
from ds_attn.backends.cuda.variants import Features, Variant
from ds_attn.backends.interface import Documents, Inputs, Options


class BackwardKernels(NamedTuple):
    keys: ScheduledKernel
    queries: ScheduledKernel | None = None  # None if `keys` is fused
    dq_sum: DqSum | None = None  # if it is: the strides, without any address
    parts: int = 1  # `keys` writes so many heads for each key head, to be summed


def _allocator(shape: tuple[int, ...], device: torch.device) -> Callable[[], Tensor]:
    """For contiguous fp32 tensors. With strides given, torch takes a third less time."""
    strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1]
    return partial(torch.empty_strided, shape, strides, dtype=torch.float32, device=device)


class Prepared:
    """It holds no reference to its documents, which own it, so both go when their packing does."""

    def __init__(self, inputs: Inputs, documents: Documents, options: Options) -> None:
        self._q, self._k, self._v = formats = [Format.of(tensor) for tensor in inputs[:3]]
        self._options = options
        self._features = Features.of(inputs.q.dtype, self._q.dim, options, inputs.alibi_slopes is not None)
        self._constants = self._constant_call()
        self._forward: ScheduledKernel | None = None
        self._backward: dict[object, BackwardKernels | None] = {}
        self.gpu = driver.gpu_at(inputs.q.get_device())
        self.lse_shape = (documents.batch, self._q.heads, documents.q_len)
        self.new_lse = _allocator(self.lse_shape, self.gpu.device)
        self.new_statistics = _allocator((2, *self.lse_shape), self.gpu.device)
        self.is_empty = self._q.heads == 0 or not documents.q_length @ documents.k_length
        # Whether the kernels can take the call as it is.
        self.is_regular = not self.is_empty and options.scale > 0 and all(map(Format.is_addressable, formats))

    @staticmethod
    def of(inputs: Inputs, documents: Documents, options: Options) -> "Prepared":
        q, k, v, _, slopes, _, _ = inputs
        formats = q.shape, k.shape, q.stride(), k.stride(), v.stride()
        key = (Prepared, q.get_device(), q.dtype, formats, slopes is None, options)
        return documents.plan(key, lambda: Prepared(inputs, documents, options))

    def call(self, inputs: Inputs) -> Call:
        """A new `Call`, with what both passes set alike."""
        call = Call.from_buffer_copy(self._constants)
        if inputs.alibi_slopes is not None:
            call.slopes = inputs.alibi_slopes.data_ptr()
            call.slopes_stride = call.heads if len(inputs.alibi_slopes) > 1 else 0
        if inputs.seed is not None:
            call.seed = inputs.seed.data_ptr()
        return call

    def forward(self, documents: Documents) -> ScheduledKernel:
        if self._forward is None:
            near, far = choices = variants.forward_variants(self._features)
            # Each pass loads all its choices at once, so that no later length stalls training with a compile.
            self.gpu.load(choices)
            is_far = mean_reach(documents, self._options) >= variants.LONG_STEPS_FROM_REACH
            formats = [self._q], [self._k, self._v], [Format.contiguous(*self._q[:4])]
            self._forward = self._schedule(far if is_far else near, documents, formats)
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
        split = variants.split_backward_variants(self._features)
        fused = variants.fused_backward_variants(self._features)
        self.gpu.load(split + fused)
        parts = group_parts(documents, options, q.heads, k.heads, self.gpu.multiprocessors)
        dq, dk = Format.contiguous(*q[:4]), Format.contiguous(k.batch, k.tokens, k.heads * parts, k.dim)
        key_formats = [k, v], [q, dout], [dk, dk]

        # Beside parts, the workspace would outgrow an fp32 dQ.
        if fused and parts == 1 and self._should_fuse(documents):
            dq_sum = DqSum(out=out.strided(), dout=dout.strided(), dq=dq.strided())
            return BackwardKernels(self._schedule(fused[0], documents, key_formats), dq_sum=dq_sum)
        queries, keys = split
        return BackwardKernels(
            keys=self._schedule(keys, documents, key_formats, parts),
            queries=self._schedule(queries, documents, ([q, out, dout], [k, v], [dq])),
            parts=parts,
        )

    def _should_fuse(self, documents: Documents) -> bool:
        options, group = self._options, self._q.heads // self._k.heads
        items_a_block = documents.query_count * self._k.heads / (KEY_TILE * self.gpu.multiprocessors)
        reach = mean_reach(documents, options)
        return (
            not options.deterministic
            and self._q.dim == self._features.dim  # the sum of dQ has whole panels
            and variants.fusing_pays(self._features, options, reach, group, items_a_block)
            and bool((documents.q_length <= documents.k_length).all())  # see csrc/attention/row_jobs.cuh
        )

    def _schedule(
        self, variant: Variant, documents: Documents, formats: Sequence[Sequence[Format]], parts: int = 1
    ) -> ScheduledKernel:
        geometry = Geometry.of(variant, self._q.heads, self._k.heads, parts)
        return ScheduledKernel(self.gpu, variant, documents, self._options, geometry, formats)

    def _constant_call(self) -> bytes:
        options = self._options
        call = Call(
            heads=self._q.heads,
            group=Divisor.of(self._q.heads // self._k.heads),
            q_len=self._q.tokens,
            drop_below=int(options.dropout_p * 2**32),
            keep_scale=1 / (1 - options.dropout_p),
            scale=options.scale,
            tanh_scale=options.scale / (options.softcap or 1.0),
            unit_log2=(options.softcap or options.scale) * math.log2(math.e),
        )
        return bytes(call)
