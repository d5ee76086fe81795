"""Adam's update of a flat fp32 share, from gradients that lie in pieces of another dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ds_attn.backends.tables import DeviceTables

_TILE, _TILES = 2048, 8  # a program takes so many tiles of one piece
_VECTOR = 8  # elements. Where all pieces start and end on whole ones, the kernel reads them as such


class Rates(NamedTuple):
    """All that is the same for every element."""

    gradient_factor: float
    coupled_decay: float  # times the weight, it is added to the gradient
    decoupled_decay: float  # times the weight, it is taken from the weight
    first_rate: float  # 1 - beta1
    second_rate: float  # 1 - beta2
    second_correction: float  # of the root
    eps: float
    step_size: float


@triton.jit
def _update(  # type: ignore[no-untyped-def]
    weights, firsts, seconds, gradients, jobs, gradient_factor, coupled_decay, decoupled_decay, first_rate,
    second_rate, second_correction, eps, step_size, UNIT: tl.constexpr, TILE: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    job = jobs + 3 * tl.program_id(0)
    source, start, count = tl.load(job) * UNIT, tl.load(job + 1) * UNIT, tl.load(job + 2) * UNIT
    for tile in range(TILES):
        index = tile * TILE + tl.arange(0, TILE)
        at, inside = start + index, index < count
        weight, first, second = (
            tl.load(weights + at, inside),
            tl.load(firsts + at, inside),
            tl.load(seconds + at, inside),
        )
        gradient = tl.load(gradients + source + index, inside).to(tl.float32) * gradient_factor
        gradient += coupled_decay * weight
        first += first_rate * (gradient - first)
        second += second_rate * (gradient * gradient - second)
        weight -= decoupled_decay * weight
        weight -= step_size * first / (tl.sqrt_rn(second) * second_correction + eps)
        tl.store(weights + at, weight, inside)
        tl.store(firsts + at, first, inside)
        tl.store(seconds + at, second, inside)


def update(weights: Tensor, firsts: Tensor, seconds: Tensor, pieces: Sequence[Tensor], rates: Rates) -> None:
    """`pieces` are contiguous and of one dtype. End to end, they are the gradient of the first `weights`."""
    sizes, addresses = np.array([(piece.numel(), piece.data_ptr()) for piece in pieces], np.int64).T
    counts = -(-sizes // (_TILE * _TILES))
    piece = np.arange(len(pieces)).repeat(counts)
    done = (np.arange(len(piece)) - (counts.cumsum() - counts)[piece]) * (_TILE * _TILES)
    sources, starts = (addresses - addresses[0]) // pieces[0].itemsize, sizes.cumsum() - sizes
    unit = 1 if ((sources | sizes) % _VECTOR).any() else _VECTOR
    jobs = np.column_stack([sources[piece] + done, starts[piece] + done, sizes[piece] - done]) // unit
    (table,) = DeviceTables([jobs], weights.device).on_current_stream()
    _update[(len(jobs),)](
        weights, firsts, seconds, pieces[0], table, *map(float, rates), unit, _TILE, _TILES, num_warps=8
    )
    torch.autograd.graph.increment_version([weights, firsts, seconds])
