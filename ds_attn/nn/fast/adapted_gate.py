"""An MLP's gate together with every product of its LoRA adapters that has a wide side.

Such a product is bound by memory, and as a kernel of its own it costs a pass over the MLP's widest tensors.
Here `gate_up` and `d_gated` come without the adapters' terms. `narrow` is the MLP's input times the As of the
gate and of the up projection, side by side, and `down_narrow` is the gate's output times the last A.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ds_attn.nn.fast.kernels import SUMMING_PROGRAMS, activation_of, add_up, power_of_two
from ds_attn.nn.fast.launch import Kernel
from ds_attn.nn.fast.tiles import LEAST_DOT, dot, load, store


class _Tiling(NamedTuple):
    rows: int
    columns: int
    steps: int  # tiles that a program takes: along a row going forward, and down a column going back
    stages: int
    warps: int


_FORWARD = _Tiling(64, 64, 8, 3, 4)
_BACKWARD = _Tiling(64, 64, 16, 3, 4)
WIDEST = SUMMING_PROGRAMS * _BACKWARD.columns


@Kernel
def _forward(  # type: ignore[no-untyped-def]
    gate_up, narrow, gate_b, up_b, down_a, gated, down_narrow_terms, rows, SCALE: tl.constexpr,
    WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, KIND: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program, stretches = tl.program_id(0), (WIDTH + COLUMNS * STEPS - 1) // (COLUMNS * STEPS)
    stretch, first = program % stretches, program // stretches * ROWS
    row, height = first.to(tl.int64), rows - first
    gate_narrow = load(narrow + row * (2 * RANK), 2 * RANK, height, RANK, ROWS, RANKS)
    up_narrow = load(narrow + row * (2 * RANK) + RANK, 2 * RANK, height, RANK, ROWS, RANKS)
    down_narrow = tl.zeros([ROWS, RANKS], tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):
        column = (stretch * STEPS + step) * COLUMNS
        width = COLUMNS if WIDTH % (COLUMNS * STEPS) == 0 else WIDTH - column
        gates = gate_up + row * (2 * WIDTH) + column
        gate = SCALE * dot(gate_narrow, load(gate_b + column * RANK, RANK, width, RANK, COLUMNS, RANKS).T)
        gate += load(gates, 2 * WIDTH, height, width, ROWS, COLUMNS)
        up = SCALE * dot(up_narrow, load(up_b + column * RANK, RANK, width, RANK, COLUMNS, RANKS).T)
        up += load(gates + WIDTH, 2 * WIDTH, height, width, ROWS, COLUMNS)
        out = (activation_of(gate, KIND)[0] * up).to(gated.dtype.element_ty)
        store(out, gated + row * WIDTH + column, WIDTH, height, width)
        down_narrow = dot(out, load(down_a + column, WIDTH, RANK, width, RANKS, COLUMNS).T, down_narrow)
    store(down_narrow, down_narrow_terms + (stretch.to(tl.int64) * rows + row) * RANK, RANK, height, RANK)


@Kernel
def _backward(  # type: ignore[no-untyped-def]
    gate_up, narrow, gate_b, up_b, down_a, d_gated, d_down_narrow, d_gate_up, d_narrow_terms, d_matrix_terms,
    rows, SCALE: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program, across = tl.program_id(0), (WIDTH + COLUMNS - 1) // COLUMNS
    stretch, column = program // across, program % across * COLUMNS
    width = COLUMNS if WIDTH % COLUMNS == 0 else WIDTH - column
    gate_matrix = load(gate_b + column * RANK, RANK, width, RANK, COLUMNS, RANKS)
    up_matrix = load(up_b + column * RANK, RANK, width, RANK, COLUMNS, RANKS)
    down_matrix = load(down_a + column, WIDTH, RANK, width, RANKS, COLUMNS)
    d_gate_matrix = tl.zeros([COLUMNS, RANKS], tl.float32)
    d_up_matrix, d_down_matrix = d_gate_matrix, d_gate_matrix
    d_narrow_terms += (program % across).to(tl.int64) * rows * (2 * RANK)
    for step in tl.range(STEPS, num_stages=STAGES):
        first = (stretch * STEPS + step) * ROWS
        row, height = first.to(tl.int64), rows - first
        at = row * (2 * WIDTH) + column
        gate_narrow = load(narrow + row * (2 * RANK), 2 * RANK, height, RANK, ROWS, RANKS)
        up_narrow = load(narrow + row * (2 * RANK) + RANK, 2 * RANK, height, RANK, ROWS, RANKS)
        d_down = load(d_down_narrow + row * RANK, RANK, height, RANK, ROWS, RANKS)
        gate = SCALE * dot(gate_narrow, gate_matrix.T)
        gate += load(gate_up + at, 2 * WIDTH, height, width, ROWS, COLUMNS)
        up = SCALE * dot(up_narrow, up_matrix.T)
        up += load(gate_up + WIDTH + at, 2 * WIDTH, height, width, ROWS, COLUMNS)
        dy = dot(d_down, down_matrix)
        dy += load(d_gated + row * WIDTH + column, WIDTH, height, width, ROWS, COLUMNS)

        value, slope = activation_of(gate, KIND)
        d_gate, d_up = (dy * up * slope).to(d_down.dtype), (dy * value).to(d_down.dtype)
        d_down_matrix = dot((value * up).to(d_down.dtype).T, d_down, d_down_matrix)
        store(d_gate, d_gate_up + at, 2 * WIDTH, height, width)
        store(d_up, d_gate_up + WIDTH + at, 2 * WIDTH, height, width)
        d_gate_matrix = dot(d_gate.T, gate_narrow, d_gate_matrix)
        d_up_matrix = dot(d_up.T, up_narrow, d_up_matrix)
        store(SCALE * dot(d_gate, gate_matrix), d_narrow_terms + row * (2 * RANK), 2 * RANK, height, RANK)
        store(SCALE * dot(d_up, up_matrix), d_narrow_terms + row * (2 * RANK) + RANK, 2 * RANK, height, RANK)
    terms = d_matrix_terms + stretch.to(tl.int64) * (3 * WIDTH * RANK)
    store(SCALE * d_gate_matrix, terms + column * RANK, RANK, width, RANK)
    store(SCALE * d_up_matrix, terms + (WIDTH + column) * RANK, RANK, width, RANK)
    store(d_down_matrix.T, terms + 2 * WIDTH * RANK + column, WIDTH, RANK, width)


class AdaptedGate:
    """`matrices` are the Bs of the gate and the up projection, `[width, rank]`, and then the last A."""

    def __init__(self, matrices: list[Tensor], scale: float, activation: str) -> None:
        self._matrices, (self._width, self._rank) = matrices, matrices[0].shape
        self._settings = scale, self._width, self._rank, max(power_of_two(self._rank), LEAST_DOT), activation

    def forward(self, gate_up: Tensor, narrow: Tensor) -> tuple[Tensor, Tensor]:
        """The gate's output and `down_narrow`."""
        rows, tiling = len(gate_up), self._fitted(_FORWARD)
        stretches = -(-self._width // (tiling.columns * tiling.steps))
        gated = gate_up.new_empty((rows, self._width))
        terms = gate_up.new_empty((stretches, rows, self._rank), dtype=torch.float32)
        tensors, programs = (
            (gate_up, narrow, *self._matrices, gated, terms),
            -(-rows // tiling.rows) * stretches,
        )
        _forward.launch(programs, tensors, rows, *self._settings, *tiling[:4], warps=tiling.warps)
        return gated, add_up(terms, gate_up.dtype)

    def backward(
        self, gate_up: Tensor, narrow: Tensor, d_gated: Tensor, d_down_narrow: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The gradients of `gate_up`, of `narrow` and of the matrices."""
        rows, tiling = len(gate_up), self._fitted(_BACKWARD)
        least_steps = power_of_two(-(-rows // (tiling.rows * SUMMING_PROGRAMS)))
        tiling = tiling._replace(steps=max(tiling.steps, least_steps))
        across, stretches = -(-self._width // tiling.columns), -(-rows // (tiling.rows * tiling.steps))
        d_gate_up = torch.empty_like(gate_up)
        # Rounding each of these many terms costs no more accuracy than rounding their sum.
        of_narrow = gate_up.new_empty((across, rows, 2 * self._rank))
        of_matrices = gate_up.new_empty((stretches, 3, self._width * self._rank), dtype=torch.float32)
        tensors = gate_up, narrow, *self._matrices, d_gated, d_down_narrow, d_gate_up, of_narrow, of_matrices
        _backward.launch(across * stretches, tensors, rows, *self._settings, *tiling[:4], warps=tiling.warps)
        sums = zip(add_up(of_matrices, gate_up.dtype).unbind(), self._matrices, strict=True)
        return d_gate_up, add_up(of_narrow, gate_up.dtype), [found.view_as(matrix) for found, matrix in sums]

    def _fitted(self, tiling: _Tiling) -> _Tiling:
        """So that the tiles fit in the smallest cards' shared memory."""
        if self._matrices[0].itemsize > 2:
            return tiling._replace(rows=min(tiling.rows, 32), stages=1)
        return tiling._replace(stages=2) if self._rank > LEAST_DOT else tiling
