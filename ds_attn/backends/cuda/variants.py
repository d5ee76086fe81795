"""Which kernels exist, what each is specialised on, and the rule that picks among them."""

from functools import cache
from typing import NamedTuple

import torch

from ds_attn.backends.interface import Options

PANEL = 64
SLAB_ROWS = 64
WARP_ROWS = 16
HEAD_DIMS = (64, 96, 128, 192, 256)  # others are computed as the next of these
MAX_HEAD_DIM = HEAD_DIMS[-1]
SHARED_BYTES = 227 * 1024


class FusedFrom(NamedTuple):
    """The fused backward pass saves two products of seven, but pays for an fp32 dQ in global memory.

    That pays from about so many visible keys per query: the later, the less often blocks meet in L2.
    """

    under_a_window: int
    ungrouped: int
    grouped: int


_FUSED_FROM = {64: FusedFrom(700, 700, 700), 128: FusedFrom(950, 1400, 2000)}  # by head size
_LONG_RUN = 4  # items a block; in a shorter run, too few of the row jobs are hidden

# Keys a step, by head size. Short steps waste less where a band begins and ends; long ones run faster.
_FORWARD_STEPS = {64: (96, 128), 96: (96, 128), 128: (96, 128), 192: (96, 96), 256: (80, 80)}
LONG_STEPS_FROM_REACH = 1024


class Features(NamedTuple):
    """What a call's kernels are specialised on. Lengths and head counts are not among them."""

    bf16: bool
    dim: int
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    layout: bool = False

    @classmethod
    def of(cls, dtype: torch.dtype, head_dim: int, options: Options, alibi: bool) -> "Features":
        return cls(
            bf16=dtype == torch.bfloat16,
            dim=next(dim for dim in HEAD_DIMS if dim >= head_dim),
            softcap=options.softcap is not None,
            alibi=alibi,
            dropout=options.dropout_p > 0,
            layout=options.layout is not None,
        )


class Variant(NamedTuple):
    """One compiled kernel: a file in csrc/kernels and the values that csrc/config.cuh explains."""

    kernel: str
    features: Features
    warpgroups: int = 2
    step: int = 64

    @property
    def rows_are_keys(self) -> bool:
        return self.kernel in ("backward_keys", "backward_wide_keys", "backward_fused")

    @property
    def fused(self) -> bool:
        return self.kernel == "backward_fused"

    @property
    def slabs(self) -> int:
        """Slabs of rows in a tile."""
        return 1 if self.kernel == "backward_wide_keys" else self.warpgroups

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    def macros(self) -> dict[str, int]:
        values = self._asdict() | self.features._asdict()
        del values["kernel"], values["features"]
        values |= {"shared_bytes": SHARED_BYTES, "fused": self.fused}
        return {f"DS_{name.upper()}": int(value) for name, value in values.items()}


@cache
def forward_variants(features: Features) -> tuple[Variant, Variant]:
    """For queries that see few keys, and for those that see many."""
    warpgroups = (
        3 if features.dim == 64 and not (features.dropout or features.alibi or features.layout) else 2
    )
    steps = (64, 64) if features.layout else _FORWARD_STEPS[features.dim]
    near, far = (Variant("forward", features, warpgroups, step) for step in steps)
    return near, far


def _queries_variant(features: Features) -> Variant:
    if features.layout or features.dim > 128:
        return Variant("backward_queries", features)
    return Variant("backward_queries", features, *((3, 64) if features.dim == 64 else (2, 96)))


@cache
def split_backward_variants(features: Features) -> tuple[Variant, Variant]:
    """dQ, then dK and dV: deterministic, and the faster way when queries see few keys."""
    # With softcap and another score change, one warpgroup lacks the registers at head size 128 already.
    narrow = features.dim <= (64 if features.softcap and (features.dropout or features.alibi) else 128)
    return (
        _queries_variant(features),
        Variant("backward_keys" if narrow else "backward_wide_keys", features),
    )


@cache
def fused_backward_variants(features: Features) -> tuple[Variant, ...]:
    """dQ, dK and dV in one kernel; nothing where it would lack the registers, or whole panels."""
    if features.dim not in _FUSED_FROM or features.softcap or features.dropout or features.layout:
        return ()
    return (Variant("backward_fused", features, step=128 if features.dim == 64 else 64),)


def fusing_pays(features: Features, options: Options, reach: float, group: int, items_a_block: float) -> bool:
    least, left, right = _FUSED_FROM[features.dim], options.left, options.right
    fills_window = left is not None and right is not None and reach >= 0.9 * (left + right)
    if fills_window and items_a_block >= _LONG_RUN:
        return reach >= least.under_a_window
    return reach >= (least.grouped if group > 1 else least.ungrouped)


def backward_variants(features: Features) -> tuple[Variant, ...]:
    return split_backward_variants(features) + fused_backward_variants(features)


def all_variants(features: Features) -> list[Variant]:
    return list(dict.fromkeys(forward_variants(features) + backward_variants(features)))
