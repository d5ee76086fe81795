"""Rotary position embeddings."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotary:
    """Rotates the first `fraction` of each head, pairing its two halves as Llama does.

    For a scaled variant, subclass it and override `frequencies`. Layers with equal ones share their tables.
    """

    theta: float = 10000.0
    fraction: float = 1.0

    def __post_init__(self) -> None:
        if not self.theta > 0 or not 0 < self.fraction <= 1:
            raise ValueError(f"Rotary needs theta > 0 and 0 < fraction <= 1, not {self}")

    @property
    def depends_on_length(self) -> bool:
        return False

    def frequencies(self, head_dim: int, length: int, device: torch.device) -> tuple[Tensor, float]:
        """Radians per position for each pair, and a gain on queries and keys.

        `length` is the micro-batch's highest position plus 1 if `depends_on_length`, and otherwise 0.
        """
        width = int(head_dim * self.fraction)
        exponents = torch.arange(0, width, 2, dtype=torch.float32, device=device) / width
        return 1.0 / self.theta**exponents, 1.0
