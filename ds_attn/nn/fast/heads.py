"""One Triton kernel for the norms and the rotation of a projection's heads, and one for their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_attn.nn.fast.kernels import SUMMING_PROGRAMS, add_up, gain_of, power_of_two, warps_for
from ds_attn.nn.fast.launch import Kernel


@triton.jit
def _halves(  # type: ignore[no-untyped-def]
    heads, exists, HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One token's heads, in the halves that rotary pairs; then the first half's places."""
    head, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    count = tl.where(exists, HEADS, 0)  # Triton 3.9's interpreter cannot broadcast `exists` itself
    at, inside = head * (2 * HALF) + column, (head < count) & (column < HALF)
    first, second = tl.load(heads + at, inside, 0.0), tl.load(heads + HALF + at, inside, 0.0)
    return first.to(tl.float32), second.to(tl.float32), at, inside


@triton.jit
def _angles(cosines, sines, row, HALF: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * HALF + column, column < HALF
    return tl.load(cosines + at, inside, 0.0), tl.load(sines + at, inside, 0.0)


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    heads, out, weight, cos, sin, exists, EPS: tl.constexpr, OFFSET: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    x, y, at, inside = _halves(heads, exists, HEADS, HALF, ROWS, COLUMNS)
    if weight is not None:
        inverse = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + EPS)[:, None]
        x *= inverse * gain_of(weight, HALF, COLUMNS, OFFSET)
        y *= inverse * gain_of(weight + HALF, HALF, COLUMNS, OFFSET)
    tl.store(out + at, x * cos - y * sin, inside)
    tl.store(out + HALF + at, y * cos + x * sin, inside)


@Kernel
def _forward(  # type: ignore[no-untyped-def]
    qkv, out, q_weight, k_weight, cosines, sines, rows, period, EPS: tl.constexpr, OFFSET: tl.constexpr,
    Q: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr, Q_ROWS: tl.constexpr, K_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, OUT_WIDTH: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _angles(cosines, sines, token % period, HALF, COLUMNS)
    q, q_out = qkv + token * ((Q + 2 * K) * 2 * HALF), out + token * OUT_WIDTH
    k, k_out = q + Q * 2 * HALF, q_out + Q * 2 * HALF
    _turn(q, q_out, q_weight, cos, sin, token < rows, EPS, OFFSET, Q, HALF, Q_ROWS, COLUMNS)
    _turn(k, k_out, k_weight, cos, sin, token < rows, EPS, OFFSET, K, HALF, K_ROWS, COLUMNS)


@triton.jit
def _turn_back(  # type: ignore[no-untyped-def]
    d_out, d_qkv, qkv, weight, d_weights, cosines, sines, rows, period, EPS: tl.constexpr,
    OFFSET: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """For a program's tokens, the heads from column `START` of `qkv`. `SIDE` is 1 for keys, or else 0."""
    program = tl.program_id(0).to(tl.int64)
    d_first_gain, d_second_gain = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(STEPS):
        token = program * STEPS + step
        start, exists = token * WIDTH + START, token < rows
        cos, sin = _angles(cosines, sines, token % period, HALF, COLUMNS)
        first, second, at, inside = _halves(
            d_out + token * (HEADS * 2 * HALF), exists, HEADS, HALF, ROWS, COLUMNS
        )
        dx, dy = first * cos + second * sin, second * cos - first * sin
        if weight is not None:
            x, y, at, inside = _halves(qkv + start, exists, HEADS, HALF, ROWS, COLUMNS)
            inverse = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + EPS)[:, None]
            x, y = tl.where(inside, x * inverse, 0.0), tl.where(inside, y * inverse, 0.0)
            d_first_gain += dx * x
            d_second_gain += dy * y
            dx *= gain_of(weight, HALF, COLUMNS, OFFSET)
            dy *= gain_of(weight + HALF, HALF, COLUMNS, OFFSET)
            along = (tl.sum(dx * x + dy * y, 1) / (2 * HALF))[:, None]
            dx, dy = inverse * (dx - x * along), inverse * (dy - y * along)
        tl.store(d_qkv + start + at, dx, inside)
        tl.store(d_qkv + start + HALF + at, dy, inside)
    if weight is not None:
        column = tl.arange(0, COLUMNS)
        terms = d_weights + (2 * program + SIDE) * (2 * HALF) + column
        tl.store(terms, tl.sum(d_first_gain, 0), column < HALF)
        tl.store(terms + HALF, tl.sum(d_second_gain, 0), column < HALF)


@Kernel
def _backward(  # type: ignore[no-untyped-def]
    dq, dk, dv, d_qkv, qkv, d_weights, q_weight, k_weight, cosines, sines, rows, period, EPS: tl.constexpr,
    OFFSET: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr, Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = (Q + 2 * K) * 2 * HALF
    _turn_back(
        dq, d_qkv, qkv, q_weight, d_weights, cosines, sines, rows, period, EPS, OFFSET, 0, WIDTH, 0, Q, HALF,
        Q_ROWS, COLUMNS, STEPS,
    )  # fmt: skip
    _turn_back(
        dk, d_qkv, qkv, k_weight, d_weights, cosines, sines, rows, period, EPS, OFFSET, Q * 2 * HALF, WIDTH,
        1, K, HALF, K_ROWS, COLUMNS, STEPS,
    )  # fmt: skip
    for step in range(STEPS):
        token = tl.program_id(0).to(tl.int64) * STEPS + step
        x, y, at, inside = _halves(dv + token * (K * 2 * HALF), token < rows, K, HALF, K_ROWS, COLUMNS)
        d_values = d_qkv + token * WIDTH + (Q + K) * 2 * HALF
        tl.store(d_values + at, x, inside)
        tl.store(d_values + HALF + at, y, inside)


class Heads:
    """`tables` are cosines and sines, `[batch or 1, seq, pairs]`. `weights` are the two norms', or empty."""

    def __init__(
        self,
        counts: tuple[int, int],
        tables: tuple[Tensor, Tensor],
        weights: list[Tensor],
        eps: float,
        offset: float,
    ) -> None:
        (batch, seq, half), (heads, kv_heads) = tables[0].shape, counts
        self._tensors = *(weights or (None, None)), *tables
        tile = power_of_two(heads), power_of_two(kv_heads), power_of_two(half)
        self._settings = batch * seq, eps, offset, heads, kv_heads, half, *tile
        self._warps = warps_for(heads * 2 * half)

    def forward(self, qkv: Tensor, out: Tensor) -> None:
        """Writes the queries and keys to the start of each row of `out`, which may be `qkv`."""
        rows, width = out.shape
        _forward.launch(rows, (qkv, out, *self._tensors), rows, *self._settings, width, warps=self._warps)

    def backward(
        self, qkv: Tensor | None, dq: Tensor, dk: Tensor, dv: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The gradients of the projection and of the norms' weights. Only norms need `qkv`."""
        batch, seq, heads, dim = dq.shape
        rows = batch * seq
        steps = 1 if qkv is None else power_of_two(-(-rows // SUMMING_PROGRAMS))
        programs, d_qkv = -(-rows // steps), dq.new_empty((rows, (heads + 2 * dk.shape[2]) * dim))
        d_weights = None if qkv is None else dq.new_empty((programs, 2, dim), dtype=torch.float32)
        tensors = dq.contiguous(), dk.contiguous(), dv.contiguous(), d_qkv, qkv, d_weights, *self._tensors
        _backward.launch(programs, tensors, rows, *self._settings, steps, warps=self._warps)
        return d_qkv, () if d_weights is None else add_up(d_weights, dq.dtype).unbind()
