"""Cuts documents into tiles, and orders them so that the card stays balanced and its L2 cache warm.

Everything here runs on the host, once per packing. Its cost does not depend on the number of heads:
the kernels expand each tile over the units themselves (csrc/attention/scheduler.cuh).
"""

import operator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.cuda.arguments import Tile
from ds_attn.backends.cuda.variants import SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options

DOCUMENT, BEGIN, END, COLUMNS, DIAGONAL = (
    getattr(Tile, name).offset // 4 for name in ("document", "begin", "end", "columns", "diagonal")
)

# How much streamed data the units that run together may keep alive in L2.
_SECTION_BYTES = 16 * 2**20
# Costs count columns. They are rounded to a unit, so that like tiles stay in their order.
_COST_UNIT = 64
_ITEM_COST = 64
_MANY_WAVES = 8  # with as many, ending on a long item costs too little to be worth ranking the tiles
KEY_TILE = 128
_SHORT_ITEM = 1024  # columns; dividing such an item saves less time than the sum takes


class Geometry(NamedTuple):
    """What a plan depends on in a kernel. Kernels that agree in it share the plan."""

    rows_are_keys: bool
    slabs: int
    units: int  # work items per tile
    stack: int  # query heads that share a slab
    members: int  # heads whose columns one item walks through
    column_bytes: int  # of the streamed tensors, per unit
    fused: bool = False

    @classmethod
    def of(cls, variant: Variant, heads: int, kv_heads: int, parts: int = 1) -> "Geometry":
        """`parts` is the number of units that share a key head, if rows are keys."""
        group = heads // kv_heads
        head_bytes = variant.features.dim * 4
        if variant.rows_are_keys:
            members = group // parts
            return cls(True, variant.slabs, kv_heads * parts, 1, members, head_bytes * members, variant.fused)
        # Stacked heads make tiles short in tokens, so less is wasted at document ends and on windows.
        stack = 1 if variant.features.layout else min(group & -group, SLAB_ROWS // WARP_ROWS)
        return cls(False, variant.slabs, heads // stack, stack, 1, -(-head_bytes * stack // group))

    @property
    def tile_tokens(self) -> int:
        return self.slabs * SLAB_ROWS // self.stack


class Plan(NamedTuple):
    tiles: NDArray[np.int32]  # one `Tile` a row, in the order to run
    section_units: int
    before: int
    after: int


def mean_reach(documents: Documents, options: Options) -> float:
    """About how many keys a query sees."""

    def compute() -> float:
        keys, pairs = documents.k_length, 0.0
        for side in sides:
            if side is None:
                pairs += float(keys.dot(documents.q_length)) / 2
            elif side:  # near the document's end, a query sees less than the side
                most = np.minimum(keys, side)
                pairs += float((most - most * most / np.maximum(2 * keys, 1)).dot(documents.q_length))
        return pairs / max(documents.query_count, 1)

    sides = options.left, options.right
    return documents.plan(("mean reach", sides), compute)


def group_parts(documents: Documents, options: Options, heads: int, kv_heads: int, blocks: int) -> int:
    """Among how many units dK and dV divide the query heads of a key head.

    One unit needs no sum afterwards. But with few key heads and tokens, its longest item would keep
    one block at work while the others idle.
    """
    group, queries = heads // kv_heads, documents.longest_queries
    if options.left is not None and options.right is not None:
        queries = min(queries, options.left + options.right + KEY_TILE)
    longest = group * queries
    mean = heads * mean_reach(documents, options) * documents.query_count / (KEY_TILE * blocks)
    # The parts must take no more memory than an fp32 dQ.
    most = group * documents.q_len // max(documents.q_len, documents.k_len)
    choices = [parts for parts in range(1, max(most, 1) + 1) if group % parts == 0]
    return next((parts for parts in choices if longest / parts <= max(1.25 * mean, _SHORT_ITEM)), choices[-1])


def column_range(tiles: NDArray[np.int32], before: int, after: int) -> tuple[NDArray, NDArray]:
    """From the first column that some row of each tile sees to past the last; empty if they see none."""
    begin, end, diagonal, columns = tiles.T[[BEGIN, END, DIAGONAL, COLUMNS]]
    first = np.minimum(np.maximum(begin + diagonal - before, 0), columns)
    return first, np.maximum(np.minimum(end + diagonal + after, columns), first)


def make_plan(documents: Documents, options: Options, geometry: Geometry, blocks: int) -> Plan:
    """The plan for a grid of `blocks`. At least one document must have queries and keys."""
    sides = options.finite_sides(documents)
    before, after = reversed(sides) if geometry.rows_are_keys else sides
    whole = _whole_documents(documents, geometry.rows_are_keys)
    tiles, counts = _cut(whole, geometry)

    # A "wave" of work keeps every block busy for as long as its longest item takes.
    band = before + after + geometry.tile_tokens
    most = min(documents.longest_queries if geometry.rows_are_keys else documents.longest_keys, band)
    most += _ITEM_COST
    waves = mean_reach(documents, options) * documents.query_count / (geometry.tile_tokens * most * blocks)
    section_units = _section_units(geometry, most, waves)
    if waves * section_units >= _MANY_WAVES and len(whole) >= blocks:
        return Plan(tiles, section_units, before, after)

    longest = np.minimum(whole[:, COLUMNS], band) + _ITEM_COST
    first, last = column_range(tiles, before, after)
    cost = last - first + _ITEM_COST
    document_waves = np.add.reduceat(cost, counts.cumsum() - counts, dtype=np.int64) / (
        longest * float(blocks)
    )
    section_units = _section_units(geometry, most, document_waves[0])
    # Documents run in batches of about one wave, longest item first. Larger batches would part the
    # tiles of a document, which share their columns; smaller ones would end on a long item.
    later_waves = document_waves[::-1].cumsum()[::-1] - document_waves
    rank = (later_waves * section_units).astype(np.int64).repeat(counts) * (most // _COST_UNIT + 2)
    rank += (cost + _COST_UNIT - 1) // _COST_UNIT
    if rank.max() < 2**15:
        rank = rank.astype(np.int16)  # which numpy sorts in linear time
    return Plan(tiles.take((-rank).argsort(kind="stable"), axis=0), section_units, before, after)


def _cut(whole: NDArray[np.int32], geometry: Geometry) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The tiles of the documents, and how many each has."""
    tokens, slab_tokens = geometry.tile_tokens, SLAB_ROWS // geometry.stack
    rows = whole[:, END]
    counts = (rows + (tokens - 1)) // tokens
    origins = (np.add.accumulate(counts, dtype=np.int32) - counts) * tokens
    if geometry.slabs == 3:
        # Tiles of three slabs seldom divide a length. Under a causal mask the short one is cheapest first.
        origins += (counts * tokens - rows) // slab_tokens * slab_tokens
    tiles = whole.copy()
    tiles[:, BEGIN] = origins
    tiles = tiles.repeat(counts, axis=0)
    begin, end = tiles[:, BEGIN], tiles[:, END]
    np.subtract(np.arange(0, len(tiles) * tokens, tokens, dtype=np.int32), begin, out=begin)
    np.minimum(begin + tokens, end, out=end)
    if geometry.slabs == 3:
        np.maximum(begin, 0, out=begin)
    return tiles, counts


def _whole_documents(documents: Documents, rows_are_keys: bool) -> NDArray[np.int32]:
    """A `Tile` for each document with rows: longest first, so that short ones fill the gaps at the end."""
    sides = [(documents.q_start, documents.q_length), (documents.k_start, documents.k_length)]
    swapped = rows_are_keys and not all(map(operator.is_, *sides))  # self-attention needs only one table
    (row_start, rows), (column_start, columns) = reversed(sides) if swapped else sides

    def build() -> NDArray[np.int32]:
        numbers = np.arange(len(rows))
        # `begin` is left to the caller.
        fields = (numbers, documents.row, row_start, rows, rows, column_start, columns, columns - rows)
        table = np.array(fields, np.int32)
        return table.T.take((-table[END]).argsort()[: np.count_nonzero(rows)], axis=0)

    return documents.plan(("whole documents", swapped), build)


def _section_units(geometry: Geometry, columns: int, waves_per_unit: float) -> int:
    """As many units as fit in L2, but enough to make about a wave."""
    # The fused kernel cannot hide the row jobs of its first and last sections, so they should be small.
    fitting = 1 if geometry.fused else _SECTION_BYTES // (columns * geometry.column_bytes)
    wanted = min(max(fitting, 0.9 / waves_per_unit if waves_per_unit else 1), geometry.units)
    return next(
        count for count in range(1, geometry.units + 1) if count >= wanted and geometry.units % count == 0
    )
