"""Seeded random calls: shapes, documents, strides and options."""

import random
from itertools import accumulate
from typing import NamedTuple

import torch

from ds_attn import BlockLayout, Packing
from tests.oracle import Document, documents_of

EDGES = sorted({0, 1} | {tile + step for tile in (16, 32, 64, 80, 96, 128, 192) for step in (-1, 0, 1)})
SECOND_EDGES = [edge + step for edge in (160, 256, 384, 512) for step in (-1, 0, 1)]


class Variant(NamedTuple):
    """What a kernel is compiled for. Everything else is drawn."""

    dtype: torch.dtype
    dim: int
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    block: int | None = None
    bias: bool = False

    def __str__(self):
        flags = [name for name in ("softcap", "alibi", "dropout", "bias") if getattr(self, name)]
        layout = [f"layout{self.block}"] if self.block else []
        return "-".join([str(self.dtype).removeprefix("torch."), f"d{self.dim}", *flags, *layout])


class Limits(NamedTuple):
    """How large a draw may be."""

    length: int
    documents: int
    heads: int
    other_dims: bool = True  # also head sizes below the variant's, down to the last multiple of 64


class Draw:
    def __init__(self, variant, number, device, limits):
        self.variant, self.device, self.limits = variant, device, limits
        self.random = random.Random(f"{variant} {number}")
        torch.manual_seed(self.random.getrandbits(32))

    def chance(self, share):
        return self.random.random() < share

    def length(self):
        longest = self.limits.length
        if self.chance(0.7):
            return self.random.choice([edge for edge in EDGES + SECOND_EDGES if edge <= longest])
        return self.random.randint(2, self.random.choice([20, longest]))

    def lengths(self):
        count = self.random.randint(1, self.limits.documents)
        lengths = [self.length() for _ in range(count)]
        return lengths, [self.length() for _ in range(count)] if self.chance(0.35) else lengths

    def dense(self):
        lengths, k_lengths = self.lengths()
        batch = min(len(lengths), 3)
        return (batch, lengths[0]), (batch, k_lengths[0]), None, None

    def packed(self, lengths=None):
        lengths, k_lengths = self.lengths() if lengths is None else (lengths, lengths)
        if self.chance(0.5):
            packing = Packing.from_lengths(lengths, k_lengths)
        else:
            cu_q, cu_k = (torch.tensor([0, *accumulate(x)], device=self.device) for x in (lengths, k_lengths))
            packing = Packing.from_cu_seqlens(cu_q.int(), cu_k.int())
        padding = self.random.choice([0, 0, 1, 37])
        return (
            (sum(lengths) + padding,),
            (sum(k_lengths) + padding,),
            packing,
            documents_of(lengths, k_lengths),
        )

    def positions(self):
        rows, documents = [[], []], []
        for number, row in enumerate(rows):
            for length in filter(None, self.lengths()[0][::2]):
                row += [-1] * self.random.choice([0, 0, 3])
                documents.append(Document(number, *[range(len(row), len(row) + length)] * 2))
                row += range(length)
        seq = max(map(len, rows))
        position_ids = torch.tensor([row + [-1] * (seq - len(row)) for row in rows], device=self.device)
        return (2, seq), (2, seq), Packing.from_position_ids(position_ids.long()), documents

    def padded(self):
        seq = self.length()
        mask = torch.zeros(2, seq, dtype=torch.bool)
        for row in mask:
            start, end = sorted(self.random.choice([edge, self.random.randint(0, seq)]) for edge in (0, seq))
            row[start:end] = True
        if not self.variant.dropout and self.chance(0.4):  # dropout counts places after holes are closed
            mask &= torch.rand(2, seq) < 0.8
        documents = [Document(n, *[row.nonzero()[:, 0].tolist()] * 2) for n, row in enumerate(mask)]
        return (2, seq), (2, seq), Packing.from_padding_mask(mask.to(self.device)), documents

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.variant.dtype)

    def strided(self, *shape):
        """Random values of `[..., seq, heads, dim]`, with strides that models produce, or odd ones."""
        *outer, seq, heads, dim = shape
        kind = self.random.choices(
            ["plain", "heads first", "fused", "dim first", "unaligned", "expanded"], [5, 3, 3, 1, 1, 1]
        )
        match kind[0]:
            case "heads first":
                return self.randn(*outer, heads, seq, dim).transpose(-2, -3)
            case "fused":
                return self.randn(*outer, seq, 3, heads, dim)[..., 1, :, :]
            case "dim first":
                return self.randn(*outer, seq, dim, heads).mT
            case "unaligned":
                return self.randn(*outer, seq, heads, dim + 3)[..., 1:-2]
            case "expanded":
                return self.randn(*outer, seq, 1, dim).expand(shape)
        return self.randn(*shape)

    def dim(self):
        dim = self.variant.dim
        if not self.limits.other_dims or self.chance(0.6):
            return dim
        below = self.random.randrange((dim - 1) // 64 * 64 + 8, dim + 1, 8)
        return below - 3 if self.chance(0.15) else below

    def window(self):
        sides = [-1, 0, 1, 15, 63, 64, 100, 128, 300]
        if self.chance(0.5):
            return self.random.choice([1, 2, 17, 64, 128, 129, 200])
        return self.random.choice(sides), self.random.choice(sides)

    def layout(self, heads, longest):
        block = self.variant.block
        if self.chance(0.25):
            return BlockLayout.local_strided(heads, block, local_blocks=2, vertical_stride=3)
        blocks = longest // block + 1
        density = self.random.choice([0.3, 0.6, 0.9])
        return BlockLayout.from_mask(
            torch.rand(self.random.choice([1, heads]), blocks, blocks) < density, block
        )

    def bias(self, full_shape):
        bias = self.randn(*(size if self.chance(0.6) else 1 for size in full_shape))
        return bias.masked_fill(torch.rand_like(bias) < 0.2, -torch.inf) if self.chance(0.4) else bias

    def call(self, lengths=None):
        """Keyword arguments for `check_attention`; of packed documents of these lengths, if given."""
        variant, choice = self.variant, self.random.choice
        kind = choice([self.dense, self.dense, self.packed, self.packed, self.positions, self.padded])
        q_shape, k_shape, packing, documents = kind() if lengths is None else self.packed(lengths)
        pairs = [(kv * group, kv) for kv in (1, 2, 3) for group in (1, 1, 2, 3, 4, 8)]
        heads, kv_heads = choice([pair for pair in pairs if pair[0] <= self.limits.heads])
        dim = self.dim()
        call = {name: self.strided(*q_shape, heads, dim) for name in ("q", "dout")}
        call |= {name: self.strided(*k_shape, kv_heads, dim) for name in ("k", "v")}
        call |= {"packing": packing, "documents": documents}
        call |= {"causal": self.chance(0.6), "deterministic": self.chance(0.4)}
        if self.chance(0.3):
            call["dlse"] = torch.randn(*q_shape, heads, device=self.device)
        if self.chance(0.3):
            call["scale"] = choice([0.5, 1.5, -1.0]) * dim**-0.5
        if self.chance(0.4):
            call["window"] = self.window()
        if self.chance(0.3):
            call["sinks"] = self.randn(heads).to(
                choice([variant.dtype, torch.promote_types(variant.dtype, torch.float32)])
            )
        if variant.softcap:
            call["softcap"] = choice([1.5, 5.0, 50.0])
        if variant.alibi:
            count = q_shape[0] if documents is None else len(documents)
            call["alibi_slopes"] = 0.3 * torch.rand(choice([(heads,), (count, heads)]), device=self.device)
        if variant.dropout:
            call["dropout_p"] = choice([0.1, 0.5])
        if variant.block:
            call["layout"] = self.layout(heads, max(q_shape[-1], k_shape[-1]))
        if variant.bias:
            call["bias"] = self.bias(
                [q_shape[0] if len(q_shape) == 2 else 1, heads, q_shape[-1], k_shape[-1]]
            )
        return call
