"""Adds a LoRA adapter's term and the residual to a layer's product, in one pass and with one rounding.

Added to a large residual by itself, the small term would be rounded away every time.
"""

import triton.language as tl
from torch import Tensor

from ds_attn.nn.fast.launch import Kernel
from ds_attn.nn.fast.tiles import LEAST_DOT, dot, load, store

_ROWS, _COLUMNS = 32, 128


@Kernel
def _sum(  # type: ignore[no-untyped-def]
    total, residual, narrow, up, rows, SCALE: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, across = tl.program_id(0), (WIDTH + COLUMNS - 1) // COLUMNS
    first, column = program // across * ROWS, program % across * COLUMNS
    row, height = first.to(tl.int64), rows - first
    width, at = COLUMNS if WIDTH % COLUMNS == 0 else WIDTH - column, row * WIDTH + column
    given = load(total + at, WIDTH, height, width, ROWS, COLUMNS).to(tl.float32)
    given += load(residual + at, WIDTH, height, width, ROWS, COLUMNS)
    term = tl.zeros([ROWS, COLUMNS], tl.float32)
    for rank in range(0, RANK, RANKS):
        part = load(narrow + row * RANK + rank, RANK, height, RANK - rank, ROWS, RANKS)
        term = dot(part, load(up + column * RANK + rank, RANK, width, RANK - rank, COLUMNS, RANKS).T, term)
    store(given + SCALE * term, total + at, WIDTH, height, width)


def add_term_and_residual(total: Tensor, residual: Tensor, narrow: Tensor, up: Tensor, scale: float) -> None:
    """`total += residual + scale * narrow @ up.T`, for contiguous tensors."""
    rows, (width, rank) = len(total), up.shape
    programs = -(-rows // _ROWS) * -(-width // _COLUMNS)
    _sum.launch(programs, (total, residual, narrow, up), rows, scale, width, rank, LEAST_DOT, _ROWS, _COLUMNS)
