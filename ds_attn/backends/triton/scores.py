"""Device code: everything between a dot product and the softmax, as `interface.py` defines it.

`query` and `key` are indices in the document, shaped to broadcast to the tile. That lets the same
code serve a tile of queries by keys and its transpose. An option that is None compiles to nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ds_attn.backends.triton.memory import offset
from ds_attn.backends.triton.walk import Item

_LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


class Pairs(NamedTuple):
    """`[batch, heads, q_len, k_len]`. A stride of zero broadcasts, and all but the last are disguised."""

    data: Any
    row_stride: Any
    head_stride: Any
    query_stride: Any
    key_stride: Any


class Dropout(NamedTuple):
    seed: Any
    threshold: Any  # A pair is kept if its 32-bit hash is at least this.
    rescale: Any  # 1 / (1 - dropout_p)


class Spans(NamedTuple):
    """The arrays of `KeySpans`, on the device."""

    row_stride: Any  # disguised
    first: Any
    end: Any


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    slopes: Any
    slopes_stride: Any  # From one document's slopes to the next's; disguised.
    bias: Pairs | None
    dropout: Dropout | None
    spans: Spans | None
    positions: Any  # of trees
    # Triton 3.6 takes no None in a nested tuple, and loses a 1 there unless a constant follows out here.
    last_constant: None = None


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    # Triton's default would round fp32 operands to TF32.
    return tl.dot(a, b, total, input_precision="ieee" if a.dtype == tl.float32 else None)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One instruction shorter than `tl.exp`, which keeps denormals."""
    return tl.exp2(x * _LOG2_E)


@triton.jit
def score(
    dots: tl.tensor,
    scoring: Scoring,
    item: Item,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    BOUNDARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, -inf where hidden, and the soft cap's derivative."""
    scores = dots * scoring.scale
    cap_derivative = 1.0
    if scoring.softcap is not None:
        squashed = _tanh(dots * (scoring.scale / scoring.softcap))
        scores = squashed * scoring.softcap
        cap_derivative = 1.0 - squashed * squashed
    query_position, key_position = query, key
    if scoring.positions is not None:
        query_position = _per_key(scoring.positions, scoring.spans, item, query)
        key_position = _per_key(scoring.positions, scoring.spans, item, key)
    if scoring.slopes is not None:
        slope = tl.load(scoring.slopes + offset(item.document, scoring.slopes_stride) + head)
        distance = query_position + (item.keys.length - item.queries.length) - key_position
        scores -= slope * tl.abs(distance).to(tl.float32)
    if scoring.bias is not None:
        pointers = pair_pointers(scoring.bias, item, head, query, key)
        scores += tl.load(pointers, in_document(item, query, key), 0.0).to(tl.float32)
    if BOUNDARY:
        lowest, highest = query_position + item.lowest, query_position + item.highest
        visible = (key_position >= lowest) & (key_position <= highest)
        if scoring.spans is not None:
            first = _per_key(scoring.spans.first, scoring.spans, item, key) - item.queries.start
            end = _per_key(scoring.spans.end, scoring.spans, item, key) - item.queries.start
            visible = visible & (query >= first) & (query < end)
        scores = tl.where(visible & in_document(item, query, key), scores, -INFINITY)
    return scores, cap_derivative


@triton.jit
def _per_key(array: tl.tensor, spans: Spans, item: Item, key: tl.tensor) -> tl.tensor:
    document = array + offset(item.keys.row, spans.row_stride) + item.keys.start
    return tl.load(document + key, key < item.keys.length, 0)


@triton.jit
def in_document(item: Item, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return (query < item.queries.length) & (key < item.keys.length)


@triton.jit
def pair_pointers(pairs: Pairs, item: Item, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    plane = pairs.data + offset(item.queries.row, pairs.row_stride) + offset(head, pairs.head_stride)
    line = plane + offset(item.queries.start + query, pairs.query_stride)
    return line + (item.keys.start + key).to(tl.int64) * pairs.key_stride


@triton.jit
def kept(
    dropout: Dropout, item: Item, head: tl.tensor, heads: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    seed = tl.load(dropout.seed)
    stream = item.queries.row.to(tl.uint32) * heads.to(tl.uint32) + head.to(tl.uint32)
    q_key = _mix(_mix(seed.to(tl.uint32) + stream) + (item.queries.start + query).to(tl.uint32))
    k_key = _mix(_mix((seed >> 32).to(tl.uint32) + stream) + (item.keys.start + key).to(tl.uint32))
    return (q_key | 1) * (k_key | 1) >= tl.cast(dropout.threshold, tl.uint32)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential form cancels, and a large cap would magnify that: use the series there."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(tl.abs(x) < 0.3, series, 1.0 - 2.0 / (tl.exp2(x * (2 * _LOG2_E)) + 1.0))
