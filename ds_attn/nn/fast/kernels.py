"""Triton kernels for the norms and the gate between a layer's matrix products. They compute in fp32.

Liger's have no second output for the residual.
Tensors are contiguous. Results have one token a row, but for the gradient of hidden states.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_attn.nn.fast.launch import Kernel

_TILE = 4096  # elements that a program holds at once, unless a row is longer
SUMMING_PROGRAMS = 512  # each writes its own term of a weight's gradient, so more cost memory traffic
_GATE_ROWS, _GATE_COLUMNS = 4, 512


@triton.jit
def _tile(first_row, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def gain_of(weight, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OFFSET: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET


@Kernel
def _add_up(terms, total, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = tl.arange(0, ROWS)[:, None].to(tl.int64), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(terms + row * width + column[None, :], (row < rows) & (column[None, :] < width), 0.0)
    tl.store(total + column, tl.sum(values.to(tl.float32), 0), column < width)


def add_up(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum over a first axis of at most `SUMMING_PROGRAMS`. torch would round it in a second kernel."""
    rows, *shape = terms.shape
    total, tile_rows = terms.new_empty(shape, dtype=dtype), power_of_two(rows)
    width, columns = total.numel(), max(_TILE // tile_rows, 1)
    _add_up.launch(-(-width // columns), (terms, total), rows, width, tile_rows, columns)
    return total


@Kernel
def _norm(  # type: ignore[no-untyped-def]
    hidden, weight, normed, copy, rows, EPS: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    at, inside = _tile(tl.program_id(0).to(tl.int64) * ROWS, rows, WIDTH, ROWS, COLUMNS)
    given = tl.load(hidden + at, inside, 0.0)
    if copy is not None:
        tl.store(copy + at, given, inside)
    x = given.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    tl.store(normed + at, x * inverse * gain_of(weight, WIDTH, COLUMNS, OFFSET), inside)


@Kernel
def _norm_backward(  # type: ignore[no-untyped-def]
    hidden, weight, d_normed, d_residual, d_hidden, d_weights, rows, EPS: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    gain, d_gain = gain_of(weight, WIDTH, COLUMNS, OFFSET), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(STEPS):
        at, inside = _tile((program * STEPS + step) * ROWS, rows, WIDTH, ROWS, COLUMNS)
        x = tl.load(hidden + at, inside, 0.0).to(tl.float32)
        dy = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        passed = 0.0 if d_residual is None else tl.load(d_residual + at, inside, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
        unit, d_unit = tl.where(inside, x * inverse, 0.0), dy * gain
        along = (tl.sum(d_unit * unit, 1) / WIDTH)[:, None]
        tl.store(d_hidden + at, passed + inverse * (d_unit - unit * along), inside)
        d_gain += dy * unit
    if d_weights is not None:
        column = tl.arange(0, COLUMNS)
        tl.store(d_weights + program * WIDTH + column, tl.sum(d_gain, 0), column < WIDTH)


def norm(hidden: Tensor, weight: Tensor, eps: float, offset: float, copy: Tensor | None) -> Tensor:
    """RMS norm with a gain of `weight + offset`. It also writes `hidden` to `copy`."""
    rows, width, tile_rows, columns = _tiling(hidden)
    normed = hidden.new_empty((rows, width))
    settings = rows, eps, offset, width, tile_rows, columns
    _norm.launch(-(-rows // tile_rows), (hidden, weight, normed, copy), *settings, warps=warps_for(columns))
    return normed


def norm_backward(
    hidden: Tensor, weight: Tensor, eps: float, offset: float, d_normed: Tensor, d_residual: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `hidden` plus `d_residual`, and that of a weight that trains."""
    rows, width, tile_rows, columns = _tiling(hidden)
    steps = power_of_two(-(-rows // (tile_rows * SUMMING_PROGRAMS))) if weight.requires_grad else 1
    programs, d_hidden = -(-rows // (tile_rows * steps)), torch.empty_like(hidden)
    d_weights = hidden.new_empty((programs, width), dtype=torch.float32) if weight.requires_grad else None
    tensors = hidden, weight, d_normed, d_residual, d_hidden, d_weights
    settings = rows, eps, offset, width, tile_rows, columns, steps
    _norm_backward.launch(programs, tensors, *settings, warps=warps_for(columns))
    return d_hidden, None if d_weights is None else add_up(d_weights, weight.dtype)


@triton.jit
def activation_of(x, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Each is `x` times a share. Returns the value and the slope."""
    if KIND == "silu":
        share = tl.sigmoid(x)
        d_share = share * (1 - share)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        share = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
        d_share = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    elif KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        d_share = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        share = tl.where(x > 0, 1.0, 0.0)
        d_share = 0.0 * share
    return x * share, share + x * d_share


@Kernel
def _gate(  # type: ignore[no-untyped-def]
    gate_up, out, d_gated, rows, WIDTH: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The forward pass or, given `d_gated`, the backward pass."""
    program, across = tl.program_id(0).to(tl.int64), (WIDTH + COLUMNS - 1) // COLUMNS
    row = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
    value, slope = activation_of(tl.load(gate_up + at, inside, 0.0).to(tl.float32), KIND)
    up = tl.load(gate_up + WIDTH + at, inside, 0.0).to(tl.float32)
    if d_gated is None:
        tl.store(out + row * WIDTH + column, value * up, inside)
    else:
        dy = tl.load(d_gated + row * WIDTH + column, inside, 0.0).to(tl.float32)
        tl.store(out + at, dy * up * slope, inside)
        tl.store(out + WIDTH + at, dy * value, inside)


def gate(gate_up: Tensor, activation: str, d_gated: Tensor | None = None) -> Tensor:
    """`activation(gate) * up` or, given its gradient, the gradient of `gate_up`."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((rows, width if d_gated is None else 2 * width))
    programs = -(-rows // _GATE_ROWS) * -(-width // _GATE_COLUMNS)
    _gate.launch(programs, (gate_up, out, d_gated), rows, width, activation, _GATE_ROWS, _GATE_COLUMNS)
    return out


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tiling(hidden: Tensor) -> tuple[int, int, int, int]:
    """The rows and the columns: of the whole, and of a program's tile."""
    width = hidden.shape[-1]
    columns = power_of_two(width)
    return hidden.numel() // width, width, max(1, _TILE // columns), columns


def warps_for(row: int) -> int:
    return 8 if row <= _TILE else 16
