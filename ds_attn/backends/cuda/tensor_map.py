"""Describes `[..., tokens, heads, dim]` tensors to the kernels. csrc/tile/ragged.cuh explains the axes."""

import ctypes
from functools import lru_cache
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ds_attn.backends.cuda.arguments import Ragged, Strided
from ds_attn.backends.cuda.driver import checked
from ds_attn.backends.cuda.variants import PANEL

_EXTENT = 2**30
_LONGEST_AXIS = 2**31 - 2**16
_WRAP_STRIDE = 2**64 // _EXTENT
_ITEM_BYTES = 2
_CHUNK = 16 // _ITEM_BYTES  # TMA addresses whole chunks


def addressable(tensor: Tensor) -> Tensor:
    """The tensor itself if TMA can read it in place, or else a copy, with zeros to fill the last chunk."""
    if tensor.data_ptr() % 16 == 0 and _strides_fit(tensor.shape, tensor.stride()):
        return tensor
    if missing := -tensor.shape[-1] % _CHUNK:
        return torch.nn.functional.pad(tensor, (0, missing)).contiguous()
    return tensor.clone(memory_format=torch.contiguous_format)


def ragged(tensor: Tensor, tokens: int, heads: int = 1) -> bytes:
    """The `Ragged` of an addressable tensor, for copies of so many tokens and heads at a time."""
    return _ragged(tensor.data_ptr(), tensor.shape, tensor.stride(), tokens, heads)


def strided(tensor: Tensor) -> bytes:
    _, batch, token, head = _used_strides(tensor.shape, tensor.stride())
    return bytes(Strided(tensor.data_ptr(), batch // _CHUNK, token // _CHUNK, head // _CHUNK))


def _used_strides(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, int, int, int]:
    """The batch size, and the strides of rows, tokens and heads.

    The stride of an axis of length 1 can be anything, so it is replaced by one that TMA accepts.
    """
    rows = shape[0] if len(shape) == 4 else 1
    batch = strides[0] if rows > 1 else 0
    token = strides[-3] if shape[-3] > 1 else batch or _CHUNK
    return rows, batch, token, strides[-2] if shape[-2] > 1 else _CHUNK


@lru_cache(maxsize=1024)
def _strides_fit(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    rows, batch, token, head = _used_strides(shape, strides)
    return (
        strides[-1] == 1
        and shape[-1] % _CHUNK == 0
        and all(stride % _CHUNK == 0 and 0 < stride * _ITEM_BYTES < _WRAP_STRIDE for stride in (token, head))
        and batch % token == 0
        and batch // token * (rows - 1) + shape[-3] < _LONGEST_AXIS
    )


# torch's allocator hands out the same addresses step after step, so most calls encode nothing.
@lru_cache(maxsize=8192)
def _ragged(address: int, shape: torch.Size, strides: tuple[int, ...], tokens: int, heads: int) -> bytes:
    _, batch, token, head = _used_strides(shape, strides)
    kind, axes = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16, 5
    geometry = _map_geometry(shape[-2], shape[-1], token, head, tokens, heads)
    encoded = checked(driver.cuTensorMapEncodeTiled(kind, axes, address, *geometry))
    result = Ragged(batch_stride=batch // token)
    ctypes.memmove(result.map, encoded.getPtr(), len(result.map))
    # The driver sets this bit if the axes suggest 128 KiB or more, as ours always do. For a smaller
    # tensor it must be clear; CUTLASS corrects it in the same way.
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    if span * _ITEM_BYTES < 128 * 1024:
        result.map[10] &= ~(1 << 5)
    return bytes(result)


# This does not depend on the number of tokens, which may be new in every micro-batch.
@lru_cache(maxsize=1024)
def _map_geometry(heads: int, dim: int, token_stride: int, head_stride: int, *box: int) -> tuple[Any, ...]:
    token_bytes = token_stride * _ITEM_BYTES
    sizes = (dim, _EXTENT, heads, _LONGEST_AXIS, _LONGEST_AXIS)
    byte_strides = (token_bytes, head_stride * _ITEM_BYTES, token_bytes, _WRAP_STRIDE - token_bytes)
    return (
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(size) for size in (PANEL, *box, 1, 1)],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
