"""The shapes that are timed, and which keys each of their queries sees."""

import json
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sparsity:
    """Phi-3-small's pattern: the nearest blocks, and every `vertical_stride`-th one, shifted per head."""

    block: int
    local_blocks: int
    vertical_stride: int

    def shows(self, head: Any, q_block: Any, k_block: Any) -> Any:
        """Takes arrays or tensors that broadcast."""
        near = q_block - k_block < self.local_blocks
        return (k_block <= q_block) & (near | ((k_block + head + 1) % self.vertical_stride == 0))


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    window: int | None = None
    sparse: Sparsity | None = None
    about: str = ""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads are no multiple of {self.kv_heads} key and value heads")
        if not self.causal and (self.window or self.sparse):
            raise ValueError("a window or a sparse pattern is timed only with the causal mask")
        if self.sparse and self.sparse.block not in (16, 32, 64, 128):
            raise ValueError(f"the sparse block must be 16, 32, 64 or 128, not {self.sparse.block}")

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def token_shape(self) -> tuple[int, ...]:
        """`(tokens,)` if packed, else `(batch, length)`."""
        return (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])

    def in_band(self, query: Any, key: Any) -> Any:
        """The causal and window masks, on arrays or tensors of positions in one document."""
        if self.window:
            return (key <= query) & (query - key < self.window)
        return key <= query if self.causal else key >= 0

    def visible(self, head: Any, query: Any, key: Any) -> Any:
        """The whole mask within one document."""
        if self.sparse is None:
            return self.in_band(query, key)
        block = self.sparse.block
        return self.in_band(query, key) & self.sparse.shows(head, query // block, key // block)

    def key_range(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The first key in each query's band, and the one after its last."""
        query = np.arange(length)
        first = np.maximum(query + 1 - (self.window or length), 0)
        return first, query + 1 if self.causal else np.full(length, length)

    def block_mask(self) -> NDArray[np.bool_]:
        """The sparse pattern of the longest document, `[heads, blocks, blocks]`."""
        assert self.sparse is not None
        blocks = np.arange(-(-max(self.lengths) // self.sparse.block))
        return self.sparse.shows(np.arange(self.heads)[:, None, None], blocks[:, None], blocks)

    def visible_pairs(self) -> int:
        """Pairs of a query and a key that it sees, over all heads and documents."""
        total = 0
        for length in self.lengths:
            first, end = self.key_range(length)
            if self.sparse is None:
                total += self.heads * int((end - first).sum())
                continue
            block = self.sparse.block
            starts = np.arange(0, length, block)
            per_query = np.minimum(end[:, None], starts + block) - np.maximum(first[:, None], starts)
            per_block = np.add.reduceat(per_query.clip(0), starts)
            total += int((self.block_mask()[:, : len(starts), : len(starts)] * per_block).sum())
        return total

    def shrunk(self) -> "Case":
        """The same kind of case, small enough for a CPU."""
        return replace(
            self,
            name=f"{self.name} (small)",
            lengths=tuple(-(-length // 32) for length in self.lengths[:16]),
            heads=self.heads // self.kv_heads,
            kv_heads=1,
            window=self.window and -(-self.window // 32),
            sparse=self.sparse and replace(self.sparse, block=16, local_blocks=2),
        )


def standard_cases() -> dict[str, Case]:
    cases = {}
    for entry in json.loads(resources.files(__package__).joinpath("cases.json").read_text()):
        sparse = Sparsity(**entry["sparse"]) if "sparse" in entry else None
        cases[entry["name"]] = Case(**entry | {"lengths": tuple(entry["lengths"]), "sparse": sparse})
    return cases
