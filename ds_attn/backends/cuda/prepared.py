"""All that follows from a call's documents, shapes and options. Layers that agree in them share it."""

import math
from functools import cached_property
from typing import NamedTuple

from ds_attn.backends.cuda import driver, variants
from ds_attn.backends.cuda.arguments import Call
from ds_attn.backends.cuda.plan import Geometry, group_parts, mean_reach
from ds_attn.backends.cuda.scheduled import ScheduledKernel
from ds_attn.backends.cuda.variants import Features, Variant
from ds_attn.backends.interface import Documents, Inputs, Options


class SplitBackward(NamedTuple):
    queries: ScheduledKernel
    keys: ScheduledKernel
    parts: int  # `keys` writes so many heads for each key head, to be summed


class FusedBackward(NamedTuple):
    prepare: Variant
    keys: ScheduledKernel
    finish: Variant


class Prepared:
    """It holds no reference to its documents, which own it, so both go when their packing does."""

    def __init__(self, inputs: Inputs, documents: Documents, options: Options) -> None:
        q = inputs.q
        self.gpu = driver.gpu_at(q.get_device())
        self.heads, self.head_dim = q.shape[-2:]
        self.lse_shape = (documents.batch, self.heads, documents.q_len)
        self.is_empty = self.heads == 0 or not documents.q_length @ documents.k_length
        self._kv_heads = inputs.k.shape[-2]
        self._options = options
        self._features = Features.of(q.dtype, self.head_dim, options, inputs.alibi_slopes is not None)
        self._reach = mean_reach(documents, options)
        self._forward: ScheduledKernel | None = None
        self._backward: SplitBackward | FusedBackward | None = None

    @staticmethod
    def of(inputs: Inputs, documents: Documents, options: Options) -> "Prepared":
        q = inputs.q
        key = ("cuda", q.get_device(), q.dtype, q.shape, inputs.k.shape, inputs.alibi_slopes is None, options)
        return documents.plan(key, lambda: Prepared(inputs, documents, options))

    def call(self, inputs: Inputs) -> Call:
        """A new `Call`, with what both passes set alike."""
        call = Call.from_buffer_copy(self._constants)
        if inputs.alibi_slopes is not None:
            call.slopes = inputs.alibi_slopes.data_ptr()
            call.slopes_stride = self.heads if len(inputs.alibi_slopes) > 1 else 0
        if inputs.seed is not None:
            call.seed = inputs.seed.data_ptr()
        return call

    # Each pass loads all its choices at once, so that no later length stalls training with a compile.

    def forward(self, documents: Documents) -> ScheduledKernel:
        if self._forward is None:
            near, far = choices = variants.forward_variants(self._features)
            self.gpu.load(choices)
            self._forward = self._schedule(
                far if self._reach >= variants.LONG_STEPS_FROM_REACH else near, documents
            )
        return self._forward

    def backward(self, documents: Documents) -> SplitBackward | FusedBackward:
        if self._backward is None:
            self._backward = self._choose_backward(documents)
        return self._backward

    def _choose_backward(self, documents: Documents) -> SplitBackward | FusedBackward:
        queries, keys = split = variants.split_backward_variants(self._features)
        fused = variants.fused_backward_variants(self._features)
        self.gpu.load(split + fused)
        parts = group_parts(documents, self._options, self.heads, self._kv_heads, self.gpu.multiprocessors)
        # Beside parts, or for heads that do not fill their panels, the workspace would outgrow an fp32 dQ.
        may_fuse = (
            fused and not self._options.deterministic and parts == 1 and self.head_dim == self._features.dim
        )
        if may_fuse and self._reach >= variants.FUSED_FROM_REACH[self.head_dim]:
            prepare, keys, finish = fused
            return FusedBackward(prepare, self._schedule(keys, documents), finish)
        return SplitBackward(
            self._schedule(queries, documents), self._schedule(keys, documents, parts), parts
        )

    def _schedule(self, variant: Variant, documents: Documents, parts: int = 1) -> ScheduledKernel:
        geometry = Geometry.of(variant, self.heads, self._kv_heads, parts)
        return ScheduledKernel(self.gpu, variant, documents, self._options, geometry)

    @cached_property
    def _constants(self) -> bytes:
        options = self._options
        scale = abs(options.scale) or 1.0  # q carries the sign
        call = Call(
            heads=self.heads,
            group=self.heads // self._kv_heads,
            q_len=self.lse_shape[2],
            drop_below=int(options.dropout_p * 2**32),
            keep_scale=1 / (1 - options.dropout_p),
            scale=scale,
            tanh_scale=scale / (options.softcap or 1.0),
            unit_log2=(options.softcap or scale) * math.log2(math.e),
        )
        return bytes(call)
