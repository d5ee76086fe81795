"""Tile sizes, by a fixed rule. Nothing is tuned at run time."""

from functools import cache
from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    """A program keeps `held` tokens of one side, and takes the other side `streamed` tokens at a time."""

    held: int
    streamed: int
    warps: int
    stages: int

    def at_most(self, held: int, streamed: int) -> "Tiles":
        held = min(self.held, held)
        warps = min(self.warps, 8 if held > 64 else 4)
        return Tiles(held, min(self.streamed, streamed), warps, self.stages)


class Tiling(NamedTuple):
    forward: Tiles
    dq: Tiles
    dk: Tiles
    dv: Tiles | None = None  # A pass of its own where dK and dV together would not fit in registers.


# By padded head size. Up to 128, two small programs on a multiprocessor measured faster than one large.
_HOPPER = {
    64: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: Tiling(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 3)),
    256: Tiling(Tiles(128, 64, 8, 2), Tiles(128, 32, 8, 3), Tiles(128, 32, 8, 2), Tiles(128, 64, 8, 2)),
}
# Within 99 KB of shared memory, the least that a card since Ampere has.
_PORTABLE = {
    64: Tiling(Tiles(128, 64, 4, 3), Tiles(128, 32, 4, 3), Tiles(64, 32, 4, 3)),
    128: Tiling(Tiles(128, 32, 4, 3), Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 2)),
    256: Tiling(Tiles(64, 32, 4, 2), Tiles(64, 16, 4, 2), Tiles(64, 16, 4, 2), Tiles(64, 32, 4, 2)),
}
# Exact fp32 products do not run on tensor cores, and keep their operands in registers.
_FP32 = {
    64: Tiling(Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2), Tiles(32, 32, 4, 2)),
    128: Tiling(Tiles(32, 16, 4, 2), Tiles(32, 16, 4, 2), Tiles(32, 16, 4, 2)),
    256: Tiling(Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
}
# The interpreter pays per tile, not per element.
_INTERPRETED = Tiling(Tiles(128, 64, 4, 1), Tiles(128, 64, 4, 1), Tiles(64, 64, 4, 1))


@cache
def choose(
    major: int | None, dtype: torch.dtype, padded_dim: int, has_bias: bool, block: int | None
) -> Tiling:
    """`major` is that of the compute capability, or None in the interpreter."""
    table = _FP32 if dtype == torch.float32 else _HOPPER if major == 9 else _PORTABLE
    tiling = _INTERPRETED if major is None else table[max(padded_dim, 64)]
    # A tile never crosses a block of the layout, so it is wholly shown or wholly skipped.
    held = streamed = block or 128
    if has_bias:  # Its tile needs an address per element, and shared memory.
        held, streamed = min(held, 64), min(streamed, 32)
    return Tiling._make(tiles and tiles.at_most(held, streamed) for tiles in tiling)
