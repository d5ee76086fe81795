"""Root-mean-square normalisation."""

import torch
from torch import Tensor, nn

from ds_attn.nn import fused
from ds_attn.nn.sharding import Shardable
from ds_attn.parallel.collectives import sum_gradient


class RmsNorm(Shardable):
    """With `zero_centered` the gain is `1 + weight`, as in Gemma.

    It is sharded only when it normalises heads: the weight stays whole, and each rank sees its own heads.
    """

    def __init__(self, size: int, eps: float, zero_centered: bool = False) -> None:
        super().__init__()
        if not eps >= 0:
            raise ValueError(f"norm_eps must be 0 or more, not {eps!r}")
        self.eps = eps
        self.zero_centered = zero_centered
        self.weight = nn.Parameter(torch.zeros(size) if zero_centered else torch.ones(size))

    def kernel_arguments(self) -> tuple[Tensor, float, float]:
        """The weight, epsilon, and what the gain adds to the weight."""
        return self.weight, self.eps, float(self.zero_centered)

    def forward(self, hidden: Tensor) -> Tensor:
        weight = sum_gradient(self.weight, self.tensor_group)
        return fused.rms_norm(hidden, weight, self.eps, self.zero_centered)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
