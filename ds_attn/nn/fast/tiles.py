"""Tiles of row-major matrices, for the kernels that make an adapter's products."""

import triton
import triton.language as tl

LEAST_DOT = 16  # the shortest side that Triton multiplies


@triton.jit
def _tile(start, STRIDE: tl.constexpr, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """The places of a tile from `start` on, and which of them lie within `rows` and `columns`."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return start + (row * STRIDE + column), (row < rows) & (column < columns)


@triton.jit
def load(start, STRIDE: tl.constexpr, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    places, inside = _tile(start, STRIDE, rows, columns, ROWS, COLUMNS)
    return tl.load(places, inside, 0.0)


@triton.jit
def store(values, start, STRIDE: tl.constexpr, rows, columns):  # type: ignore[no-untyped-def]
    places, inside = _tile(start, STRIDE, rows, columns, values.shape[0], values.shape[1])
    tl.store(places, values, inside)


@triton.jit
def dot(left, right, total=None):  # type: ignore[no-untyped-def]
    return tl.dot(left, right, total, input_precision="ieee")
