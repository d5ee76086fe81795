"""Cuts documents into tiles, and orders them so that the card stays balanced and its L2 cache warm.

Everything here runs on the host, once per packing. Its cost does not depend on the number of heads:
the kernels expand each tile over the units themselves (csrc/attention/scheduler.cuh).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.cuda.variants import SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options

# How much streamed data the units that run together may keep alive in L2.
_SECTION_BYTES = 16 * 2**20


class Heads(NamedTuple):
    """How a kernel divides the heads."""

    units: int  # work items per tile
    stack: int  # query heads that share a slab
    members: int  # heads whose columns one item walks through
    sharing: int  # units that stream the same columns

    @classmethod
    def of(cls, variant: Variant, heads: int, kv_heads: int) -> "Heads":
        group = heads // kv_heads
        if variant.rows_are_keys:
            return cls(kv_heads, 1, group, 1)
        # Stacked heads make tiles short in tokens, so less is wasted at document ends and on windows.
        stack = 1 if variant.features.layout else min(group & -group, SLAB_ROWS // WARP_ROWS)
        return cls(heads // stack, stack, 1, group // stack)


class Plan(NamedTuple):
    tiles: NDArray[np.int32]  # one `Tile` a row, in the order to run
    section_units: int
    before: int
    after: int


def mean_reach(documents: Documents, options: Options) -> float:
    """About how many keys a query sees."""
    half = documents.k_length / 2
    sides = [half if side is None else np.minimum(half, side) for side in (options.left, options.right)]
    return float((sides[0] + sides[1]) @ documents.q_length) / max(int(documents.q_length.sum()), 1)


def column_range(
    begin: NDArray, end: NDArray, diagonal: NDArray, columns: NDArray, before: int, after: int
) -> tuple[NDArray, NDArray]:
    """From the first column that some row of each tile sees to past the last; empty if they see none."""
    first = np.minimum(np.maximum(begin + diagonal - before, 0), columns)
    return first, np.maximum(np.minimum(end + diagonal + after, columns), first)


def make_plan(documents: Documents, options: Options, variant: Variant, heads: Heads, blocks: int) -> Plan:
    """The plan for a grid of `blocks`. At least one document must have queries and keys."""
    unbounded = documents.q_len + documents.k_len
    before, after = (unbounded if side is None else min(side, unbounded) for side in (options.left, options.right))
    queries, keys = (documents.q_start, documents.q_length), (documents.k_start, documents.k_length)
    (row_start, rows), (column_start, columns) = (keys, queries) if variant.rows_are_keys else (queries, keys)
    if variant.rows_are_keys:
        before, after = after, before

    # Longest documents first, so that the short ones fill the gaps at the end.
    chosen = np.argsort(-rows, kind="stable")[: np.count_nonzero(rows)]
    rows, columns = rows[chosen], columns[chosen]
    slab_tokens = SLAB_ROWS // heads.stack
    tile_tokens = variant.slabs * slab_tokens
    counts = -(-rows // tile_tokens)
    firsts = np.cumsum(counts) - counts
    lead = 0
    if not variant.rows_are_keys and variant.slabs == 3:
        # Tiles of three slabs seldom divide a length. Under a causal mask the short one is cheapest first.
        lead = (counts * tile_tokens - rows) // slab_tokens * slab_tokens
    fields = (chosen, documents.row[chosen], row_start[chosen], -firsts * tile_tokens - lead, rows)
    fields += (column_start[chosen], columns, columns - rows)
    tiles = np.repeat(np.array(fields, dtype=np.int32).T, counts, axis=0)
    begin = tiles[:, 3] + np.arange(0, len(tiles) * tile_tokens, tile_tokens, dtype=np.int32)
    tiles[:, 4] = end = np.minimum(begin + tile_tokens, tiles[:, 4])
    tiles[:, 3] = begin = np.maximum(begin, 0)

    first, last = column_range(begin, end, tiles[:, 7], tiles[:, 6], before, after)
    cost = (last - first + variant.step - 1) // variant.step + 1
    longest = np.maximum.reduceat(cost, firsts)
    # A "wave" of work keeps every block busy for as long as its longest item takes.
    waves = np.add.reduceat(cost, firsts, dtype=np.int64) / (longest * float(blocks))

    bytes_per_column = heads.members * variant.features.dim * (8 if variant.fused else 4)
    fitting = _SECTION_BYTES // (int(longest.max()) * variant.step * bytes_per_column) * heads.sharing
    wanted = min(max(fitting, 1 / waves[0]), heads.units)
    section_units = next(count for count in range(1, heads.units + 1) if count >= wanted and heads.units % count == 0)

    # Documents run in batches of about one wave, longest item first. Larger batches would part the
    # tiles of a document, which share their columns; smaller ones would end on a long item.
    waves_after = np.cumsum(waves[::-1])[::-1] - waves
    batch = np.repeat((waves_after * section_units).astype(np.int64), counts)
    rank = -(batch * (int(longest.max()) + 1) + cost)
    order = np.argsort(rank.astype(np.int16) if rank.min() > -(2**15) else rank, kind="stable")
    return Plan(tiles.take(order, axis=0), section_units, before, after)
