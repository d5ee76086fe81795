"""The checks that `arguments.py` names. Each raises, or returns its value in the form that backends take."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ds_attn.backends import NAMES

Window = int | tuple[int | None, int | None]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_NO_LIMIT = 2**30  # a window this wide is none, so that kernels can add it to a position in 32 bits


def qkv(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, got {', '.join(type(x).__name__ for x in (q, k, v))}")
    device = q.device
    if k.device != device or v.device != device:
        raise ValueError(f"q, k and v must be on one device, got {device}, {k.device} and {v.device}")
    q, k, v = _autocast(q, k, v)
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype:
        raise TypeError(f"q, k and v must have one dtype, got {dtype}, {k.dtype} and {v.dtype}")
    if dtype not in _DTYPES:
        raise TypeError(f"q, k and v must have dtype bfloat16, float16, float32 or float64, got {dtype}")
    _check_shapes(q.shape, k.shape, v.shape, packed)
    return q, k, v


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kind = "cuda" if q.is_cuda else q.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return q, k, v
    dtype = torch.get_autocast_dtype(kind)
    q, k, v = (x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in (q, k, v))
    return q, k, v


def _check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, packed: bool) -> None:
    axes = len(q)
    if axes != 4 and not (axes == 3 and packed):
        raise ValueError(
            f"q must be [batch, seq, heads, dim], or [tokens, heads, dim] with a packing; got shape {list(q)}"
        )
    if k[:-1] != v[:-1]:
        raise ValueError(
            f"k and v must have one shape, got {list(k)} and {list(v)}; only the last axis may differ"
        )
    if len(k) != axes or (axes == 4 and k[0] != q[0]):
        raise ValueError(
            f"q and k must have the same axes and batch size, got shapes {list(q)} and {list(k)}"
        )
    if k[-1] != q[-1] or q[-1] == 0:
        raise ValueError(f"q and k must have one head size, above 0; got {q[-1]} and {k[-1]}")
    if v[-1] == 0:
        raise ValueError("v must have a head size above 0")
    if k[-2] == 0 or q[-2] % k[-2]:
        raise ValueError(f"the {k[-2]} heads of k and v must divide the {q[-2]} heads of q")


def _check_float_tensor(name: str, value: Any, device: torch.device) -> None:
    if not isinstance(value, Tensor) or value.dtype not in _DTYPES:
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a floating-point tensor, got {found}")
    if value.device != device:
        raise ValueError(f"{name} must be on the device of q, {device}; got {value.device}")


def per_head(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    _check_float_tensor(name, value, q.device)
    if value.shape != (q.shape[-2],):
        raise ValueError(f"{name} must have shape [heads] = [{q.shape[-2]}], got {list(value.shape)}")
    return value


def slopes(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    _check_float_tensor(name, value, q.device)
    heads = q.shape[-2]
    if value.ndim not in (1, 2) or value.shape[-1] != heads:
        raise ValueError(f"{name} must be [{heads}] or [documents, {heads}], got {list(value.shape)}")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient: detach it, or pass learned slopes through bias")
    return (value[None] if value.ndim == 1 else value).float().contiguous()


def per_pair(name: str, value: Tensor, q: Tensor, k: Tensor) -> Tensor:
    _check_float_tensor(name, value, q.device)
    full = [q.shape[0] if q.ndim == 4 else 1, q.shape[-2], q.shape[-3], k.shape[-3]]
    shape = [1] * (4 - value.ndim) + list(value.shape)
    if len(shape) > 4 or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to [batch, heads, q, k] = {full}, got {list(value.shape)}")
    return value if value.ndim == 4 else value.view(shape)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def finite(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if (number := finite(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, or None; got {number}")
    return number


def fraction(name: str, value: Any) -> float:
    if not 0 <= (number := finite(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {number}")
    return number


def count(name: str, value: Any, least: int = 0) -> int:
    if not _is_integer(value):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def backend_name(name: str, value: Any) -> str:
    if value != "auto" and value not in NAMES:
        raise ValueError(f'{name} must be "auto", "cuda", "triton" or "reference", got {value!r}')
    return value


def instance_of(kind: type, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a ds_attn.{kind.__name__}, got {type(value).__name__}")
    return value


def sides(name: str, value: Any) -> tuple[int | None, int | None]:
    return window_sides(value)


def window_sides(window: Any) -> tuple[int | None, int | None]:
    """How many keys before and after its own place a query sees; None for all."""
    if _is_integer(window):
        if window < 1:
            raise ValueError(f"window must be at least 1, or None for no window; got {window}")
        window = (window - 1, window - 1)
    elif not (
        isinstance(window, (tuple, list))
        and len(window) == 2
        and all(side is None or _is_integer(side) for side in window)
    ):
        raise TypeError(f"window must be an integer or a pair (left, right) of integers, got {window!r}")
    elif any(side is not None and side < -1 for side in window):
        raise ValueError(f"each side of window must be at least 0, or -1 for no limit; got {window}")
    left, right = (int(side) if side is not None and 0 <= side < _NO_LIMIT else None for side in window)
    return left, right


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)
