"""Which kernels exist, what each is specialised on, and the rule that picks among them."""

from typing import NamedTuple

import torch

from ds_attn.backends.interface import Options

PANEL = 64
SLAB_ROWS = 64
WARP_ROWS = 16
MAX_HEAD_DIM = 256
SHARED_BYTES = 227 * 1024
ROW_PASS_THREADS = 256

# The fused backward pass saves two products of seven, but pays for an fp32 dQ in global memory.
# That pays from about this many visible keys per query.
FUSED_FROM_REACH = 700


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
            dim=-(-head_dim // PANEL) * PANEL,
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
    fused: bool = False
    tune: int = 0
    loader_registers: int = 24

    @property
    def rows_are_keys(self) -> bool:
        return self.kernel.endswith("keys")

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
        values |= {"shared_bytes": SHARED_BYTES, "row_pass_threads": ROW_PASS_THREADS}
        return {f"DS_{name.upper()}": int(value) for name, value in values.items()}


def forward_variant(features: Features) -> Variant:
    if features.layout:
        return Variant("forward", features)
    if features.dim == 64 and not (features.dropout or features.alibi):
        return Variant("forward", features, warpgroups=3, step=128)
    return Variant("forward", features, step={64: 128, 128: 128, 192: 96, 256: 80}[features.dim])


def split_backward_variants(features: Features) -> tuple[Variant, Variant]:
    """dQ, then dK and dV: deterministic, and the faster way when queries see few keys."""
    narrow = features.dim <= 128
    return (
        Variant("backward_queries", features),
        Variant("backward_keys" if narrow else "backward_wide_keys", features),
    )


def fused_backward_variants(features: Features) -> tuple[Variant, ...]:
    """Prepare, accumulate and finish dQ; nothing where there is no fused kernel."""
    if features.dim > 128 or features.layout:
        return ()
    plain = Features(features.bf16, features.dim)
    return (
        Variant("prepare_dq", plain),
        Variant("backward_keys", features, fused=True),
        Variant("finish_dq", plain),
    )


def backward_variants(features: Features) -> tuple[Variant, ...]:
    return split_backward_variants(features) + fused_backward_variants(features)
