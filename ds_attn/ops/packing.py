"""`Packing`: which tokens form which document."""

from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from ds_attn.ops import traced
from ds_attn.ops.handles import make_handle, resolve
from ds_attn.ops.memo import remembered
from ds_attn.ops.readers import Source, read
from ds_attn.ops.spans import Spans

Kind = Literal["lengths", "cu_seqlens", "position_ids", "padding_mask"]


class Packing:
    """Which tokens form which document. A query sees only the keys of its own.

    Build one for each micro-batch with a `from_` method and give it to every layer: it is checked once, and
    it keeps the kernels' work plans. Tokens are counted row after row through the batch.
    """

    def __init__(self, *, _handle: Tensor) -> None:
        self._handle = _handle

    @cached_property
    def _spans(self) -> Spans:
        return resolve(self._handle)

    @staticmethod
    def from_lengths(lengths: Source, k_lengths: Source | None = None) -> "Packing":
        """Documents that follow one another. Tokens after the last are padding."""
        return _build("lengths", lengths, k_lengths)

    @staticmethod
    def from_cu_seqlens(cu_q: Source, cu_k: Source | None = None) -> "Packing":
        """Document `n` has the queries from `cu_q[n]` up to `cu_q[n + 1]`, and likewise keys."""
        return _build("cu_seqlens", cu_q, cu_k)

    @staticmethod
    def from_position_ids(position_ids: Source) -> "Packing":
        """A document starts with each row, and wherever a position is not the one before plus 1.

        -1 is padding.
        """
        return _build("position_ids", position_ids, None)

    @staticmethod
    def from_padding_mask(mask: Source, query_mask: Source | None = None) -> "Packing":
        """One document a row: the tokens where `mask` is true, wherever the padding lies.

        Give `query_mask` when the queries are not the same tokens as the keys.
        """
        return _build("padding_mask", mask, query_mask)

    def __reduce__(self) -> tuple[Any, ...]:
        return _of, (Spans(self._spans.queries, self._spans.keys),)  # without the plans

    def __repr__(self) -> str:
        queries, keys = self._spans.queries.length, self._spans.keys.length
        return f"Packing({len(queries)} documents, {queries.sum()} queries, {keys.sum()} keys)"


def _of(spans: Spans) -> Packing:
    return Packing(_handle=make_handle(spans))


def _build(kind: Kind, first: Source, second: Source | None, shared: bool = False) -> Packing:
    second = None if second is first else second
    if torch.compiler.is_compiling():
        return Packing(_handle=traced.read_packing(kind, first, second, shared))
    if shared and isinstance(first, Tensor) and (second is None or isinstance(second, Tensor)):
        return remembered(kind, (first, second), lambda: _of(read(kind, first, second)))
    return _of(read(kind, first, second))


def shared_packing(kind: Kind, first: Source, second: Source | None = None) -> Packing:
    """`Packing.from_<kind>(first, second)`, built once however many layers ask with the same tensors."""
    return _build(kind, first, second, shared=True)
