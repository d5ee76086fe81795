"""`Packing`: which tokens form which document."""

from typing import Any, Literal

from torch import Tensor

from ds_attn.ops.handles import make_handle
from ds_attn.ops.memo import remembered
from ds_attn.ops.readers import Source, read
from ds_attn.ops.spans import Spans

Kind = Literal["lengths", "cu_seqlens", "position_ids", "padding_mask"]


class Packing:
    """Which tokens form which document. A query sees only the keys of its own.

    Build one for each micro-batch with a `from_` method and give it to every layer: it is checked once, and
    it keeps the kernels' work plans. Tokens are counted row after row through the batch.
    """

    _spans: Spans
    _handle: Tensor

    def __init__(self, spans: Spans) -> None:
        if not isinstance(spans, Spans):
            raise TypeError("build a Packing with one of its from_ methods, such as Packing.from_lengths")
        self._spans, self._handle = spans, make_handle(spans)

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
        return Packing, (Spans(self._spans.queries, self._spans.keys),)  # without the plans

    def __repr__(self) -> str:
        queries, keys = self._spans.queries.length, self._spans.keys.length
        return f"Packing({len(queries)} documents, {queries.sum()} queries, {keys.sum()} keys)"


def _build(kind: Kind, first: Source, second: Source | None) -> Packing:
    return Packing(read(kind, first, second))


def shared_packing(kind: Kind, first: Source, second: Source | None = None) -> Packing:
    """`Packing.from_<kind>(first, second)`, built once however many layers ask with the same tensors."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor | None):
        return _build(kind, first, second)
    return remembered(
        kind, (first,) if second is None else (first, second), lambda: _build(kind, first, second)
    )
