"""The layers of a decoder, for `LayerSpec` and `TiedLayerSpec` or as plain modules.

Each takes `(hidden, position_ids, *extras)`, or `hidden` alone, and returns the same form. Extras are passed
on unread, and every float among them gets a gradient, as the stock engine demands.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ds_attn.config.settings import check_sizes
from ds_attn.losses.causal_lm import causal_lm_loss
from ds_attn.losses.interface import BoundLoss, Head, OutputLayer
from ds_attn.nn import fast
from ds_attn.nn.attention import Attention
from ds_attn.nn.mlp import Mlp
from ds_attn.nn.norm import RmsNorm
from ds_attn.nn.positions import packing_of_spans
from ds_attn.pipeline.boundary import keep_grads
from ds_attn.runtime.tiles import in_tiles

Activations = Tensor | Sequence[Any]
INITIAL_STD = 0.02


class VocabularyLayer(OutputLayer):
    """A `[vocab_size, hidden_size]` weight that can turn hidden states into logits."""

    def __init__(self, vocab_size: int, hidden_size: int, logit_softcap: float | None) -> None:
        super().__init__()
        check_sizes(vocab_size=vocab_size, hidden_size=hidden_size)
        if logit_softcap is not None and not 0 < logit_softcap < math.inf:
            raise ValueError(
                f"logit_softcap must be a positive number, or None for no cap, not {logit_softcap!r}"
            )
        self.logit_softcap = logit_softcap
        self.weight = nn.Parameter(torch.empty(vocab_size, hidden_size).normal_(std=INITIAL_STD))

    def _predict(self, hidden: Tensor, labels: Tensor | None, loss: BoundLoss | None) -> Any:
        head = Head(self.weight, softcap=self.logit_softcap)
        if labels is not None:
            return causal_lm_loss.summed(hidden, head, labels).mean()
        return head.logits(hidden) if loss is None else loss(hidden, head)


class EmbeddingLayer(VocabularyLayer):
    """Token ids to hidden states, times `scale`.

    Given hidden states it is the tied head and returns logits, so it can be both `TiedLayerSpec`s of a model.
    """

    def __init__(
        self,
        vocab_size: int,
        hidden_size: int,
        *,
        padding_idx: int | None = None,
        scale: float = 1.0,
        logit_softcap: float | None = None,
    ) -> None:
        super().__init__(vocab_size, hidden_size, logit_softcap)
        if padding_idx is not None and not -vocab_size <= padding_idx < vocab_size:
            raise ValueError(f"padding_idx ({padding_idx}) is not among the {vocab_size} tokens")
        self.padding_idx = padding_idx
        self.scale = scale

    def forward(
        self, inputs: Activations, labels: Tensor | None = None, *, loss: BoundLoss | None = None
    ) -> Any:
        first, *rest = _entries(inputs)
        if first.is_floating_point():
            return self._predict(unpack(inputs)[0], labels, loss)
        hidden = F.embedding(first, self.weight, self.padding_idx)
        if self.scale != 1:
            hidden = hidden * torch.tensor(self.scale, dtype=hidden.dtype, device="cpu")  # Gemma rounds it
        return pack(inputs, *_kept([hidden, *rest]))


class AttentionLayer(nn.Module):
    """`hidden + attention(norm(hidden))`, causal. Other keywords go to `ds_attn.Attention`.

    With `spans`, the first two extras are `first` and `end` of `Packing.from_spans`, and it is not causal.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        *,
        norm_eps: float = 1e-6,
        zero_centered_norm: bool = False,
        post_norm: bool = False,
        spans: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.spans = spans
        options.setdefault("causal", not spans)
        self.attention = Attention(
            hidden_size,
            num_heads,
            num_kv_heads,
            norm_eps=norm_eps,
            zero_centered_norm=zero_centered_norm,
            **options,
        )
        self.norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm)
        self.post_norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm) if post_norm else None

    def forward(self, inputs: Activations) -> Activations:
        hidden, *rest = unpack(inputs)
        spans = {}  # a subclass's own attention may take no such keyword
        if self.spans:
            if len(rest) < 3:
                raise TypeError("With spans=True a layer takes (hidden, position_ids, first, end, *extras)")
            spans["packing"] = packing_of_spans(rest[1], rest[2], hidden, self.attention.sequence_group)
        position_ids = rest[0] if rest else None
        if self.post_norm is None and fast.serves(hidden, self.norm, self.attention):
            from ds_attn.nn.fast.attention import add_attention  # it needs Triton

            total = add_attention(hidden, self.norm, self.attention, position_ids, spans.get("packing"))
            return pack(inputs, total, *rest)
        update = self.attention(self.norm(hidden), position_ids, **spans)
        return pack(inputs, hidden + (self.post_norm(update) if self.post_norm else update), *rest)


class MlpLayer(nn.Module):
    """`hidden + mlp(norm(hidden))`, with a gated MLP that is 4 times as wide by default."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        activation: str = "silu",
        bias: bool = False,
        norm_eps: float = 1e-6,
        zero_centered_norm: bool = False,
        post_norm: bool = False,
    ) -> None:
        super().__init__()
        intermediate_size = 4 * hidden_size if intermediate_size is None else intermediate_size
        check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        self.mlp = Mlp(hidden_size, intermediate_size, activation, bias)
        self.norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm)
        self.post_norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm) if post_norm else None

    def forward(self, inputs: Activations) -> Activations:
        hidden, *rest = unpack(inputs)
        if self.post_norm is None and fast.serves(hidden, self.norm, self.mlp):
            from ds_attn.nn.fast.mlp import add_mlp  # it needs Triton

            return pack(inputs, add_mlp(hidden, self.norm, self.mlp), *rest)
        if tile_tokens := getattr(self.mlp, "tile_tokens", None):
            return pack(
                inputs, hidden + in_tiles(self._update, hidden, tile_tokens, self, self.mlp.mesh.data), *rest
            )
        return pack(inputs, hidden + self._update(hidden), *rest)

    def _update(self, hidden: Tensor) -> Tensor:
        update = self.mlp(self.norm(hidden))
        return self.post_norm(update) if self.post_norm else update


class NormLayer(nn.Module):
    """The final norm alone, to stand before a tied head."""

    def __init__(self, hidden_size: int, *, norm_eps: float = 1e-6, zero_centered_norm: bool = False) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size)
        self.norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm)

    def forward(self, inputs: Activations) -> Activations:
        hidden, *rest = unpack(inputs)
        return pack(inputs, self.norm(hidden), *rest)


class HeadLayer(VocabularyLayer):
    """The final norm and the logits. Given `labels` it returns their loss, and never holds all logits."""

    def __init__(
        self,
        hidden_size: int,
        vocab_size: int,
        *,
        norm_eps: float = 1e-6,
        zero_centered_norm: bool = False,
        logit_softcap: float | None = None,
    ) -> None:
        super().__init__(vocab_size, hidden_size, logit_softcap)
        self.norm = RmsNorm(hidden_size, norm_eps, zero_centered_norm)

    def forward(
        self, inputs: Activations, labels: Tensor | None = None, *, loss: BoundLoss | None = None
    ) -> Any:
        return self._predict(self.norm(unpack(inputs)[0]), labels, loss)


def _entries(inputs: Activations) -> Sequence[Any]:
    entries = (inputs,) if isinstance(inputs, Tensor) else inputs
    if not isinstance(entries, tuple | list) or not entries or not isinstance(entries[0], Tensor):
        raise TypeError(
            f"A layer takes a tensor or a tuple (tensor, position_ids, *extras), not {type(inputs).__name__}"
        )
    return entries


def _kept(entries: Sequence[Any]) -> Sequence[Any]:
    has_float_extra = any(isinstance(entry, Tensor) and entry.is_floating_point() for entry in entries[1:])
    return keep_grads(tuple(entries)) if has_float_extra else entries


def unpack(inputs: Activations) -> Sequence[Any]:
    return _kept(_entries(inputs))


def pack(inputs: Activations, *entries: Any) -> Activations:
    return entries[0] if isinstance(inputs, Tensor) else entries
