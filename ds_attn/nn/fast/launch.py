"""Launches Triton kernels without their dispatch, which costs the host twice as much as the launch."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor

from ds_attn.backends.tables import raw_stream

_ALIGNMENT = 16  # bytes; Triton compiles a kernel for pointers that have it, and another for the rest
_KEPT = 256


class Kernel:
    """A decorator like `triton.jit`, for a function whose pointers come first.

    Integers named `rows` and `period` change with the batch, so Triton does not compile for their values.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = triton.jit(function, do_not_specialize=["rows", "period"])
        self._compiled: dict[object, Any] = {}

    def launch(self, programs: int, tensors: Sequence[Tensor | None], *settings: Any, warps: int = 4) -> None:
        """On the current stream of the first tensor's card, which is the current one."""
        card = tensors[0].get_device()  # type: ignore[union-attr]
        pointers = [None if one is None else (one.dtype, one.data_ptr() % _ALIGNMENT) for one in tensors]
        key = card, warps, settings, *pointers
        if (compiled := self._compiled.get(key)) is not None:
            compiled[programs, 1, 1](*tensors, *settings, stream=raw_stream(card))
            return
        if len(self._compiled) >= _KEPT:
            self._compiled.clear()
        self._compiled[key] = self._function[(programs,)](*tensors, *settings, num_warps=warps)
