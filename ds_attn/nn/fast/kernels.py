"""Triton kernels for what lies between a layer's matrix products. They compute in fp32.

Liger's have no second output for the residual, and take a launch each for the heads' norms and rotation.
Tensors are contiguous. Results have one token a row, but for the gradient of hidden states.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_attn.nn.fast.launch import Kernel

_TILE = 4096  # elements that a program holds at once, unless a row is longer
_NORM_PROGRAMS = 512  # each writes its own sum for the weight's gradient, so more cost memory traffic
_GATE_ROWS, _GATE_COLUMNS = 4, 512


@triton.jit
def _tile(first_row, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def _gain(weight, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, OFFSET: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET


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
    tl.store(normed + at, x * inverse * _gain(weight, WIDTH, COLUMNS, OFFSET), inside)


@Kernel
def _norm_backward(  # type: ignore[no-untyped-def]
    hidden, weight, d_normed, d_residual, d_hidden, d_weights, rows, EPS: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    gain, d_gain = _gain(weight, WIDTH, COLUMNS, OFFSET), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(STEPS):
        at, inside = _tile((program * STEPS + step) * ROWS, rows, WIDTH, ROWS, COLUMNS)
        x = tl.load(hidden + at, inside, 0.0).to(tl.float32)
        dy = tl.load(d_normed + at, inside, 0.0).to(tl.float32)
        passed = tl.load(d_residual + at, inside, 0.0).to(tl.float32)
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
    _norm.launch(-(-rows // tile_rows), (hidden, weight, normed, copy), *settings, warps=_warps(columns))
    return normed


def norm_backward(
    hidden: Tensor, weight: Tensor, eps: float, offset: float, d_normed: Tensor, d_residual: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `hidden` plus `d_residual`, and that of a weight that trains, in fp32."""
    rows, width, tile_rows, columns = _tiling(hidden)
    steps = _power_of_two(-(-rows // (tile_rows * _NORM_PROGRAMS))) if weight.requires_grad else 1
    programs, d_hidden = -(-rows // (tile_rows * steps)), torch.empty_like(hidden)
    d_weights = hidden.new_empty((programs, width), dtype=torch.float32) if weight.requires_grad else None
    tensors = hidden, weight, d_normed, d_residual, d_hidden, d_weights
    settings = rows, eps, offset, width, tile_rows, columns, steps
    _norm_backward.launch(programs, tensors, *settings, warps=_warps(columns))
    return d_hidden, None if d_weights is None else d_weights.sum(0)


@triton.jit
def _halves(heads, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    """One token's heads, in the halves that rotary pairs; then the first half's places."""
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, inside = head * (2 * HALF) + column, (head < HEADS) & (column < HALF)
    first, second = tl.load(heads + at, inside, 0.0), tl.load(heads + HALF + at, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32), at, inside


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    heads, out, weight, cos, sin, EPS: tl.constexpr, OFFSET: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    x, y, at, inside = _halves(heads, HEADS, HALF, ROWS, COLUMNS)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + EPS)[:, None]
        x *= inverse * _gain(weight, HALF, COLUMNS, OFFSET)
        y *= inverse * _gain(weight + HALF, HALF, COLUMNS, OFFSET)
    tl.store(out + at, x * cos - y * sin, inside)
    tl.store(out + HALF + at, y * cos + x * sin, inside)


@triton.jit
def _turn_back(  # type: ignore[no-untyped-def]
    d_out, d_heads, qkv, start, weight, d_weights, d_start, cos, sin, EPS: tl.constexpr, OFFSET: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first, second, at, inside = _halves(d_out, HEADS, HALF, ROWS, COLUMNS)
    dx, dy = first * cos + second * sin, second * cos - first * sin
    if weight is not None:
        x, y, at, inside = _halves(qkv + start, HEADS, HALF, ROWS, COLUMNS)
        inverse = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + EPS)[:, None]
        x, y = tl.where(inside, x * inverse, 0.0), tl.where(inside, y * inverse, 0.0)
        column = tl.arange(0, COLUMNS)
        tl.store(d_weights + d_start + column, tl.sum(dx * x, 0), column < HALF)
        tl.store(d_weights + d_start + HALF + column, tl.sum(dy * y, 0), column < HALF)
        dx *= _gain(weight, HALF, COLUMNS, OFFSET)
        dy *= _gain(weight + HALF, HALF, COLUMNS, OFFSET)
        along = (tl.sum(dx * x + dy * y, 1) / (2 * HALF))[:, None]
        dx, dy = inverse * (dx - x * along), inverse * (dy - y * along)
    tl.store(d_heads + start + at, dx, inside)
    tl.store(d_heads + start + HALF + at, dy, inside)


@triton.jit
def _angles(table, token, period, HALF: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(table + token % period * HALF + column, column < HALF, 0.0)


@Kernel
def _heads(  # type: ignore[no-untyped-def]
    qkv, out, q_weight, k_weight, cosines, sines, rows, EPS: tl.constexpr, OFFSET: tl.constexpr,
    OUT_WIDTH: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr, Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _angles(cosines, token, rows, HALF, COLUMNS), _angles(sines, token, rows, HALF, COLUMNS)
    q, q_out = qkv + token * ((Q + 2 * K) * 2 * HALF), out + token * OUT_WIDTH
    _turn(q, q_out, q_weight, cos, sin, EPS, OFFSET, Q, HALF, Q_ROWS, COLUMNS)
    _turn(q + Q * 2 * HALF, q_out + Q * 2 * HALF, k_weight, cos, sin, EPS, OFFSET, K, HALF, K_ROWS, COLUMNS)


@Kernel
def _heads_backward(  # type: ignore[no-untyped-def]
    dq, dk, dv, d_qkv, qkv, q_weight, k_weight, d_weights, cosines, sines, rows, EPS: tl.constexpr,
    OFFSET: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr, Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _angles(cosines, token, rows, HALF, COLUMNS), _angles(sines, token, rows, HALF, COLUMNS)
    start = token * ((Q + 2 * K) * 2 * HALF)
    _turn_back(
        dq + token * (Q * 2 * HALF), d_qkv, qkv, start, q_weight, d_weights, token * (4 * HALF), cos, sin,
        EPS, OFFSET, Q, HALF, Q_ROWS, COLUMNS,
    )  # fmt: skip
    _turn_back(
        dk + token * (K * 2 * HALF), d_qkv, qkv, start + Q * 2 * HALF, k_weight, d_weights,
        token * (4 * HALF) + 2 * HALF, cos, sin, EPS, OFFSET, K, HALF, K_ROWS, COLUMNS,
    )  # fmt: skip
    x, y, at, inside = _halves(dv + token * (K * 2 * HALF), K, HALF, K_ROWS, COLUMNS)
    d_values = d_qkv + start + (Q + K) * 2 * HALF
    tl.store(d_values + at, x, inside)
    tl.store(d_values + HALF + at, y, inside)


class Heads:
    """The norms and the rotation of a projection's query and key heads.

    `cos` and `sin` are `[batch or 1, seq, pairs]`. Without `weights`, one for each norm, there are no norms.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        cos: Tensor,
        sin: Tensor,
        weights: list[Tensor],
        eps: float,
        offset: float,
    ) -> None:
        half = cos.shape[2]
        self._weights = weights or (None, None)
        self._tables, self._settings = (cos, sin), (cos.numel() // half, eps, offset)
        self._sizes = (
            heads,
            kv_heads,
            half,
            _power_of_two(heads),
            _power_of_two(kv_heads),
            _power_of_two(half),
        )
        self._warps = _warps(heads * 2 * half)

    def forward(self, qkv: Tensor, out: Tensor) -> None:
        """Writes the queries and keys to the start of each row of `out`, which may be `qkv`."""
        tensors = qkv, out, *self._weights, *self._tables
        _heads.launch(len(qkv), tensors, *self._settings, out.shape[1], *self._sizes, warps=self._warps)

    def backward(self, qkv: Tensor | None, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of the projection and, in fp32, of the norms' weights. Only norms need `qkv`."""
        batch, seq, heads, dim = dq.shape
        d_qkv = dq.new_empty((batch * seq, (heads + 2 * dk.shape[2]) * dim))
        d_weights = None if qkv is None else dq.new_empty((batch * seq, 2, dim), dtype=torch.float32)
        given = dq.contiguous(), dk.contiguous(), dv.contiguous()
        tensors = *given, d_qkv, qkv, *self._weights, d_weights, *self._tables
        _heads_backward.launch(batch * seq, tensors, *self._settings, *self._sizes, warps=self._warps)
        return d_qkv, [] if d_weights is None else list(d_weights.sum(0).unbind())


@triton.jit
def _activation(x, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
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
    value, slope = _activation(tl.load(gate_up + at, inside, 0.0).to(tl.float32), KIND)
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


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tiling(hidden: Tensor) -> tuple[int, int, int, int]:
    """The rows and the columns: of the whole, and of a program's tile."""
    width = hidden.shape[-1]
    columns = _power_of_two(width)
    return hidden.numel() // width, width, max(1, _TILE // columns), columns


def _warps(row: int) -> int:
    return 8 if row <= _TILE else 16
