"""Describes `[..., tokens, heads, dim]` tensors to the kernels. csrc/tile/ragged.cuh explains the axes."""

import ctypes
import math
from functools import lru_cache
from typing import NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from ds_attn.backends.cuda.arguments import Ragged, Strided
from ds_attn.backends.cuda.driver import checked
from ds_attn.backends.cuda.variants import PANEL

ALIGNMENT = 16  # bytes; TMA addresses whole chunks of this size
ITEM_BYTES = 2

_EXTENT = 2**30
_LONGEST_AXIS = 2**31 - 2**16
_WRAP_STRIDE = 2**64 // _EXTENT
_CHUNK = ALIGNMENT // ITEM_BYTES
_MAPS_KEPT = 1024


class Format(NamedTuple):
    """A tensor less its address."""

    batch: int
    tokens: int
    heads: int
    dim: int
    batch_stride: int
    token_stride: int
    head_stride: int
    dim_stride: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Format":
        """The stride of an axis of length 1 can be anything, so it is replaced by one that TMA accepts."""
        batch, tokens, heads, dim = (1, *tensor.shape)[-4:]
        batch_stride, token_stride, head_stride, dim_stride = (0, *tensor.stride())[-4:]
        batch_stride = batch_stride if batch > 1 else 0
        token_stride = token_stride if tokens > 1 else batch_stride or _CHUNK
        head_stride = head_stride if heads > 1 else _CHUNK
        return cls(batch, tokens, heads, dim, batch_stride, token_stride, head_stride, dim_stride)

    @classmethod
    @lru_cache(maxsize=1024)
    def contiguous(cls, *shape: int) -> "Format":
        return cls(*shape, *(math.prod(shape[axis:]) for axis in range(1, 5)))

    @lru_cache(maxsize=1024)  # noqa: B019 (a format is a few integers)
    def is_addressable(self) -> bool:
        strides = (self.token_stride, self.head_stride)
        return (
            self.dim_stride == 1
            and self.dim % _CHUNK == 0
            and all(stride % _CHUNK == 0 and 0 < stride * ITEM_BYTES < _WRAP_STRIDE for stride in strides)
            and self.batch_stride % self.token_stride == 0
            and self.batch_stride // self.token_stride * (self.batch - 1) + self.tokens < _LONGEST_AXIS
        )

    @lru_cache(maxsize=1024)  # noqa: B019
    def maps(self, tokens: int, heads: int = 1) -> "Maps":
        """For copies of so many tokens and heads at a time."""
        last = sum((size - 1) * stride for size, stride in zip(self[:4], self[4:], strict=True))
        is_small = (last + 1) * ITEM_BYTES < 128 * 1024
        # A map does not depend on the number of tokens, which may be new in every micro-batch.
        batch_tokens = self.batch_stride // self.token_stride if self.batch > 1 else 0
        strides = self.token_stride, self.head_stride
        return _shared_maps(self.heads, self.dim, strides, (tokens, heads), batch_tokens, is_small)

    def strided(self) -> Strided:
        """Without its address."""
        return Strided(None, *(stride // _CHUNK for stride in self[4:7]))


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if TMA can read it in place, or else a copy, with zeros to fill the last chunk."""
    if tensor.data_ptr() % ALIGNMENT == 0 and Format.of(tensor).is_addressable():
        return tensor
    if missing := -tensor.shape[-1] % _CHUNK:
        return torch.nn.functional.pad(tensor, (0, missing)).contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


class Maps(dict[int, bytes]):
    """The `Ragged` of one format by address. torch's allocator repeats addresses, so few are encoded."""

    def __init__(
        self,
        heads: int,
        dim: int,
        strides: tuple[int, int],
        box: tuple[int, int],
        batch_tokens: int,
        is_small: bool,
    ) -> None:
        self._batch_tokens, self._is_small = batch_tokens, is_small
        token_bytes, head_bytes = (stride * ITEM_BYTES for stride in strides)
        sizes = (dim, _EXTENT, heads, _LONGEST_AXIS, _LONGEST_AXIS)
        byte_strides = (token_bytes, head_bytes, token_bytes, _WRAP_STRIDE - token_bytes)
        self._geometry = (
            [driver.cuuint64_t(size) for size in sizes],
            [driver.cuuint64_t(stride) for stride in byte_strides],
            [driver.cuuint32_t(size) for size in (PANEL, *box, 1, 1)],
            [driver.cuuint32_t(1)] * len(sizes),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def __missing__(self, address: int) -> bytes:
        kind, axes = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, len(self._geometry[0])
        encoded = checked(driver.cuTensorMapEncodeTiled(kind, axes, address, *self._geometry))
        ragged = Ragged(batch_stride=self._batch_tokens)
        ctypes.memmove(ragged.map, encoded.getPtr(), len(ragged.map))
        # The driver sets this bit if the axes suggest 128 KiB or more, as ours always do. For a smaller
        # tensor it must be clear; CUTLASS corrects it in the same way.
        if self._is_small:
            ragged.map[10] &= ~(1 << 5)
        if len(self) >= _MAPS_KEPT:
            self.clear()
        self[address] = result = bytes(ragged)
        return result


_shared_maps = lru_cache(maxsize=128)(Maps)
