"""Device code: a program's work item, and the order in which it visits the other side's tiles.

A program holds one tile (of queries, or of keys) and streams the other side past it in two loops: the
interior tiles, which need no mask, and then those on the boundary. `plan.py` builds the tables.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ds_attn.backends.triton.memory import INTERPRETED, Span
from ds_attn.backends.triton.plan import COLUMNS

_COLUMNS = tl.constexpr(COLUMNS)
_LISTED_AT_ONCE = tl.constexpr(128)


class Work(NamedTuple):
    """The kernel argument. The last two are None without a layout."""

    items: Any
    list_offsets: Any = None
    lists: Any = None


class Item(NamedTuple):
    document: Any
    queries: Span
    keys: Span
    lowest: Any  # A pair is visible if lowest <= key - query <= highest.
    highest: Any
    first: Any  # The first token of the held tile.


class Walk(NamedTuple):
    """Tile numbers; with a layout, places in the list of tiles that starts at `listed`."""

    begin: Any
    interior_begin: Any
    interior_end: Any
    end: Any
    listed: Any


def _interpreted_range(start: Any, end: Any) -> Iterator[Any]:
    # Triton 3.6's interpreter turns loop bounds into integers in a way that NumPy 2.4 refuses.
    return (start + step for step in range((end - start).handle.data.item()))


loop = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def read_item(work: Work, index: tl.tensor) -> Item:
    entry = work.items + index.to(tl.int64) * _COLUMNS
    row = tl.load(entry + 1)
    queries = Span(row, tl.load(entry + 2), tl.load(entry + 3))
    keys = Span(row, tl.load(entry + 4), tl.load(entry + 5))
    return Item(tl.load(entry), queries, keys, tl.load(entry + 6), tl.load(entry + 7), tl.load(entry + 8))


@triton.jit
def read_walk(work: Work, index: tl.tensor, head: tl.tensor, TILES_PER_BLOCK: tl.constexpr) -> Walk:
    entry = work.items + index.to(tl.int64) * _COLUMNS
    begin, interior_begin = tl.load(entry + 9), tl.load(entry + 10)
    interior_end, end = tl.load(entry + 11), tl.load(entry + 12)
    listed = tl.full((), 0, tl.int64)
    if work.lists is not None:
        offsets = work.list_offsets + tl.load(entry + 13) + head * tl.load(entry + 14)
        listed = tl.load(offsets)
        blocks = work.lists + listed
        count = (tl.load(offsets + 1) - listed).to(tl.int32)
        begin = _listed_before(begin, blocks, count, TILES_PER_BLOCK)
        interior_begin = _listed_before(interior_begin, blocks, count, TILES_PER_BLOCK)
        interior_end = _listed_before(interior_end, blocks, count, TILES_PER_BLOCK)
        end = _listed_before(end, blocks, count, TILES_PER_BLOCK)
    return Walk(begin, interior_begin, interior_end, end, listed)


@triton.jit
def _listed_before(
    tile: tl.tensor, blocks: tl.tensor, count: tl.tensor, TILES_PER_BLOCK: tl.constexpr
) -> tl.tensor:
    """How many tiles of the listed blocks come before `tile`."""
    total = tl.full((_LISTED_AT_ONCE,), 0, tl.int32)
    for chunk in loop(0, (count + _LISTED_AT_ONCE - 1) // _LISTED_AT_ONCE):
        places = chunk * _LISTED_AT_ONCE + tl.arange(0, _LISTED_AT_ONCE)
        ahead = tile - tl.load(blocks + places, places < count, tile) * TILES_PER_BLOCK
        total += tl.minimum(tl.maximum(ahead, 0), TILES_PER_BLOCK)
    return tl.sum(total)


@triton.jit
def step_count(walk: Walk, BOUNDARY: tl.constexpr) -> tl.tensor:
    steps = walk.interior_end - walk.interior_begin
    if BOUNDARY:
        steps = walk.end - walk.begin - steps
    return steps


@triton.jit
def tile_at(
    work: Work, walk: Walk, step: tl.tensor, BOUNDARY: tl.constexpr, TILES_PER_BLOCK: tl.constexpr
) -> tl.tensor:
    if BOUNDARY:
        tile = walk.begin + step
        tile += tl.where(tile < walk.interior_begin, 0, walk.interior_end - walk.interior_begin)
    else:
        tile = walk.interior_begin + step
    if work.lists is not None:
        block = tl.load(work.lists + walk.listed + tile // TILES_PER_BLOCK)
        tile = block * TILES_PER_BLOCK + tile % TILES_PER_BLOCK
    return tile
