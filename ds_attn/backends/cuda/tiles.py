"""Cuts documents into tiles. The cost does not depend on the number of heads: the kernels expand each tile
over the units themselves (csrc/attention/scheduler.cuh)."""

import math
import operator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.cuda.arguments import Tile
from ds_attn.backends.cuda.variants import SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents

DOCUMENT, BEGIN, END, COLUMNS, DIAGONAL, PHASE = (
    getattr(Tile, name).offset // 4 for name in ("document", "begin", "end", "columns", "diagonal", "phase")
)
_SLAB_WARPS = SLAB_ROWS // WARP_ROWS
_HIGHEST_STACK = 8


class Geometry(NamedTuple):
    """What a plan depends on in a kernel. Kernels that agree in it share the plan."""

    rows_are_keys: bool
    slabs: int
    units: int  # work items per tile
    stack: int  # query heads that share a tile
    members: int  # heads whose columns one item walks through
    column_bytes: int  # of the streamed tensors, per unit
    fused: bool = False
    bias: bool = False
    positions: bool = False
    step: int = 0  # if the host says which steps are hidden

    @classmethod
    @cache
    def of(cls, variant: Variant, heads: int, kv_heads: int, parts: int = 1) -> "Geometry":
        """`parts` is the number of units that share a key head, if rows are keys."""
        features, group = variant.features, heads // kv_heads
        head_bytes = 2 * (features.qk_dim + features.v_dim)
        if variant.rows_are_keys:
            members = group // parts
            shares = kv_heads * parts, 1, members, head_bytes * members
        else:
            stack = 1 if features.layout or features.bias_bytes else _stack_of(group)
            shares = heads // stack, stack, 1, -(-head_bytes * stack // group)
        step = variant.step if features.layout or features.spans else 0
        switches = variant.fused, features.bias_bytes > 0, features.positions
        return cls(variant.rows_are_keys, variant.slabs, *shares, *switches, step)

    @property
    def warps(self) -> int:
        return self.slabs * _SLAB_WARPS

    @property
    def tile_tokens(self) -> int:
        """On average, where the stack does not divide the warps."""
        return self.slabs * SLAB_ROWS // self.stack

    @property
    def box(self) -> tuple[int, int]:
        """The tokens and heads of the resident rows that one copy brings."""
        return (SLAB_ROWS, 1) if self.stack == 1 else (WARP_ROWS, math.gcd(self.stack, _SLAB_WARPS))


def _stack_of(group: int) -> int:
    """Stacked heads make tiles short in tokens, so less is wasted at document ends and on windows."""
    return max(stack for stack in range(1, _HIGHEST_STACK + 1) if group % stack == 0)


def whole_documents(documents: Documents, rows_are_keys: bool) -> NDArray[np.int32]:
    """A `Tile` for each document with rows: longest first, so that short ones fill the gaps at the end."""
    sides = [(documents.q_start, documents.q_length), (documents.k_start, documents.k_length)]
    swapped = rows_are_keys and not all(map(operator.is_, *sides))  # self-attention needs only one table
    (row_start, rows), (column_start, columns) = reversed(sides) if swapped else sides

    def build() -> NDArray[np.int32]:
        numbers = np.arange(len(rows))
        # `begin` and `phase` are left to `cut`.
        fields = (numbers, documents.row, row_start, rows, rows, column_start, columns, columns - rows, rows)
        table = np.array(fields, np.int32)
        return table.T.take((-table[END]).argsort()[: np.count_nonzero(rows)], axis=0)

    return documents.plan(("whole documents", swapped), build)


def cut(whole: NDArray[np.int32], geometry: Geometry, aligned: bool) -> tuple[NDArray[np.int32], NDArray]:
    """The tiles of the documents, and how many each has. `aligned` tiles begin at multiples of their size."""
    # Everything here counts "places": a warp's 16 tokens of one head.
    warps, stack = geometry.warps, geometry.stack
    places = (whole[:, END] + (WARP_ROWS - 1)) // WARP_ROWS * stack
    counts = (places + (warps - 1)) // warps
    origins = (np.add.accumulate(counts, dtype=np.int32) - counts) * warps
    if not aligned:
        # Under a causal mask the first queries see least, so the short tile is cheapest there.
        left_over = (places - (counts - 1) * warps + (stack - 1)) // stack * stack
        origins += np.maximum(warps - left_over, 0)
    tiles = whole.repeat(counts, axis=0)
    first = np.arange(0, len(tiles) * warps, warps, dtype=np.int32) - origins.repeat(counts)
    np.minimum((first + (warps + stack - 1)) // stack * WARP_ROWS, tiles[:, END], out=tiles[:, END])
    np.maximum(first, 0, out=first)
    block = first // stack
    tiles[:, BEGIN], tiles[:, PHASE] = block * WARP_ROWS, first - block * stack
    return tiles, counts


def column_range(tiles: NDArray[np.int32], before: int, after: int) -> tuple[NDArray, NDArray]:
    """From the first column in some row's band to past the last, for each tile; empty if there is none."""
    begin, end, diagonal, columns = tiles.T[[BEGIN, END, DIAGONAL, COLUMNS]]
    first = np.minimum(np.maximum(begin + diagonal - before, 0), columns)
    return first, np.maximum(np.minimum(end + diagonal + after, columns), first)
