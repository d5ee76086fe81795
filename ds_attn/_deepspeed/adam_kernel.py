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
    weights, firsts, seconds, gradients, table, gradient_factor, coupled_decay, decoupled_decay, first_rate,
    second_rate, second_correction, eps, step_size, PIECES: tl.constexpr, UNIT: tl.constexpr,
    TILE: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """`table` has four rows with an entry for each piece: its first program, source, start and size."""
    entry = table + tl.sum((tl.load(table + tl.arange(0, PIECES)) <= tl.program_id(0)).to(tl.int32)) - 1
    done = (tl.program_id(0) - tl.load(entry)) * (TILE * TILES)
    source, start = tl.load(entry + PIECES) * UNIT + done, tl.load(entry + 2 * PIECES) * UNIT + done
    count = tl.load(entry + 3 * PIECES) * UNIT - done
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
    programs = -(-sizes // (_TILE * _TILES))
    places = np.array([(addresses - addresses[0]) // pieces[0].itemsize, sizes.cumsum() - sizes, sizes])
    unit = 1 if (places % _VECTOR).any() else _VECTOR
    table = np.full((4, triton.next_power_of_2(len(pieces))), programs.sum())
    table[0, : len(pieces)], table[1:, : len(pieces)] = programs.cumsum() - programs, places // unit
    tensors = weights, firsts, seconds, pieces[0], *DeviceTables([table], weights.device).on_current_stream()
    settings = *map(float, rates), table.shape[1], unit, _TILE, _TILES
    _update[(int(programs.sum()),)](*tensors, *settings, num_warps=8)
    torch.autograd.graph.increment_version([weights, firsts, seconds])
