"""Transformers' attention interface."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.utils import logging

from ds_attn.compat.transformers.documents import (
    counts_tokens,
    given,
    packing_of_starts,
    places_in_documents,
    restarts,
)
from ds_attn.compat.transformers.masks import Mask, as_bias, note_padding
from ds_attn.compat.transformers.mixing import why_not_packed
from ds_attn.compat.transformers.rules import Rule
from ds_attn.config.settings import Settings
from ds_attn.nn.attend import LayerAttention, attend
from ds_attn.nn.positions import Positions, positions_of
from ds_attn.ops import Packing, shared_packing
from ds_attn.ops.checks import window_sides
from ds_attn.ops.memo import remembered
from ds_attn.parallel.mesh import Mesh

Result = TypeVar("Result")

_logger = logging.get_logger(__name__)
# Models pass many arguments that are not meant for attention. These are, and would change its result.
_UNSUPPORTED = ("head_mask", "indices", "block_indices", "block_table", "sinks")
_UNCONFIGURED = LayerAttention(1, Settings(), Mesh())  # no default depends on the heads


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, heads, seq, dim]` to `[batch, seq, heads, dim]`, and no attention weights."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f'ds_attn cannot honour {name}: use attn_implementation="eager"')
    if others.get("output_attentions"):
        _logger.warning_once(
            'ds_attn has no weights to return: output_attentions needs attn_implementation="eager".'
        )
    batch = max(len(query), len(key))  # learned queries come once for all rows
    q, k, v = (
        x.transpose(1, 2) if len(x) == batch else x.transpose(1, 2).expand(batch, -1, -1, -1)
        for x in (query, key, value)
    )

    layer = _layer_of(module, q.shape[2])
    bias = positions = packing = None
    if isinstance(attention_mask, Tensor) and attention_mask.ndim != 2:
        if key_of_section := _key_that_needs_positions(layer):
            raise ValueError(f"{key_of_section} cannot be combined with a dense or 4-D attention mask")
        mask, bias = Mask(Rule()), _given_bias(attention_mask, q, k)
    else:
        if isinstance(attention_mask, Mask):
            mask = attention_mask
        else:
            mask = _implied_mask(module, attention_mask, q, k, others)
        k, v = _keys_in_use(mask, module, q, k, v)
        position_ids = _own_positions(others.get("position_ids"), mask, module, q, k)
        if given.positions is not None:
            positions, packing = _as_in_our_layers(given.positions, mask, layer, q)
        elif layer.mesh.sequence is not None or (layer.settings.branches and position_ids is not None):
            positions, packing = _as_in_our_layers(position_ids, mask, layer, q)
        else:
            packing = _packing(position_ids, mask, others)
            _check_model_can_pack(module, position_ids, mask, len(q), others)
            bias = None if mask.holes is None or mask.spans is not None else mask.holes.to(q.device)
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            if positions is not None:
                q = _tempered(q, positions.own, module)
            elif position_ids is not None and q.shape[1] > 1:
                q = _tempered(q, places_in_documents(position_ids, mask.real, mask.rule), module)
    if layer.settings.sparsity is not None and q.shape[1] != k.shape[1]:
        raise ValueError('"ds_attn.sparsity" counts blocks from the first query: pass use_cache=False')
    if position_bias is not None:
        position_bias = position_bias[..., : k.shape[1]]
        bias = position_bias if bias is None else position_bias + bias

    own = {"softcap": softcap, "dropout_p": dropout, "deterministic": others.get("deterministic")}
    out = attend(
        q, k, v, positions, layer, training=module.training, packing=packing, sinks=s_aux, bias=bias,
        causal=mask.rule.causal and mask.rule.blocks is None, scale=scaling,
        window=_narrower(mask.rule.sides, layer.settings.window),
        **{name: value for name, value in own.items() if value},
    )  # fmt: skip
    return out, None


def _layer_of(module: nn.Module, heads: int) -> LayerAttention:
    layer = getattr(module, "ds_attn_layer", _UNCONFIGURED)
    if layer is not _UNCONFIGURED and layer.heads_on_tensor_rank != heads:  # config.json is not of this layer
        layer = LayerAttention(heads, layer.settings, replace(layer.mesh, tensor=None))
        module.ds_attn_layer = layer  # type: ignore[assignment]
    return layer


def _tempered(q: Tensor, in_document: Tensor, module: nn.Module) -> Tensor:
    """Llama-4 has scaled each query by its place in this rank's row, and not in its document."""
    period, gain = vars(module)["floor_scale"], vars(module)["attn_scale"]

    def temperature(places: Tensor) -> Tensor:
        return 1 + gain * torch.log1p((places + 1) // period)

    ratio = temperature(in_document.to(q.device)) / temperature(torch.arange(q.shape[1], device=q.device))
    return (q * ratio[..., None, None]).to(q.dtype)


def _narrower(one: Any, other: Any) -> Any:
    """What both windows show."""
    if one is None or other is None:
        return other if one is None else one
    pairs = zip(window_sides(one), window_sides(other), strict=True)
    return tuple(b if a is None else a if b is None else min(a, b) for a, b in pairs)


def _once(purpose: object, tensors: tuple[Tensor | None, ...], build: Callable[[], Result]) -> Result:
    return build() if torch.compiler.is_compiling() else remembered(purpose, tensors, build)


def _given_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A 4-D mask says everything, as it does to eager attention: nothing causal is added."""
    if mask.ndim != 4:
        raise ValueError(f"attention_mask must be 2-D or 4-D, got shape {list(mask.shape)}")
    if mask.shape[-1] not in (1, k.shape[1]):
        raise _cache_error(mask.shape[-1], k.shape[1])
    if mask.is_floating_point():
        return mask
    return _once(("bias", q.dtype), (mask,), lambda: as_bias(mask, q.dtype))


def _implied_mask(
    module: nn.Module, real: Tensor | None, q: Tensor, k: Tensor, others: dict[str, Any]
) -> Mask:
    """For a model that made no mask, or passes its padding mask on as it would to flash-attn."""
    causal = others.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    window = others.get("sliding_window")
    mask = Mask(Rule(bool(causal), None if window is None else (window - 1, window - 1)))
    if real is not None:
        note_padding(mask, real[:, -k.shape[1] :], q.shape[1])
    return mask


def _keys_in_use(mask: Mask, module: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if mask.keys is None:
        return k, v
    if k.shape[1] > mask.keys == q.shape[1] and id(module) in mask.layers_seen:
        # A recomputed layer has appended again to a cache that was empty the first time.
        return k[:, -mask.keys :], v[:, -mask.keys :]
    if k.shape[1] != mask.keys:
        raise _cache_error(mask.keys, k.shape[1])
    if not torch.compiler.is_compiling():
        mask.layers_seen.add(id(module))
    return (k, v) if mask.filled_keys == mask.keys else (k[:, : mask.filled_keys], v[:, : mask.filled_keys])


def _cache_error(expected: int, found: int) -> ValueError:
    return ValueError(
        f"the attention mask is for {expected} keys, but the layer brought {found}. If checkpointing is "
        "recomputing it, it has appended to the KV cache again: train with use_cache=False"
    )


def _own_positions(passed: Any, mask: Mask, module: nn.Module, q: Tensor, k: Tensor) -> Tensor | None:
    """The positions, if they count the tokens of both the queries and the keys."""
    batch, seq = q.shape[:2]
    positions = passed if counts_tokens(passed, batch, seq) else mask.positions
    config = getattr(module, "config", None)
    may_cross = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
    if counts_tokens(positions, batch, seq) and seq == k.shape[1] and (mask.rule.causal or not may_cross):
        return positions
    # A rank's slice of a row may be one token long.
    return passed if seq == k.shape[1] == 1 and isinstance(passed, Tensor) else None


def _packing(positions: Tensor | None, mask: Mask, others: dict[str, Any]) -> Packing | None:
    cu_q, numbers, real = others.get("cu_seq_lens_q"), mask.rule.document_numbers, mask.real
    if mask.spans is not None and mask.starts is not None:
        if cu_q is not None and len(cu_q) - 1 > len(mask.starts) + mask.starts.sum():
            raise ValueError("with chunks or image tokens, cu_seq_lens_q needs position_ids as well")
        return mask.spans
    if cu_q is not None and real is None:
        return shared_packing("cu_seqlens", cu_q, others.get("cu_seq_lens_k"))
    if positions is None or positions.shape[-1] == 1:
        if cu_q is not None:
            raise ValueError("cu_seq_lens_q with a padded attention_mask needs position_ids as well")
        if numbers is None:
            return mask.padding
        return _once("numbered", (numbers,), lambda: packing_of_starts(numbers.diff() != 0, None))
    # Transformers looks for packed documents only when there is neither a mask nor a cache. It then starts
    # one at every jump, as our layers do.
    if numbers is not None and real is None:
        return shared_packing("position_ids", positions)

    def at_restarts() -> Packing:
        tokens = positions >= 0 if real is None else real
        return packing_of_starts(restarts(positions, tokens), tokens if mask.holes is None else None)

    return _once("restarts", (positions, real), at_restarts)


def _check_model_can_pack(
    module: nn.Module, positions: Tensor | None, mask: Mask, batch: int, others: dict[str, Any]
) -> None:
    if (reason := why_not_packed(module, others)) is None:
        return
    cu_q, real = others.get("cu_seq_lens_q"), mask.real
    is_packed = cu_q is not None and len(cu_q) - 1 > batch
    if positions is not None and not is_packed:
        is_packed = _once("is packed", (positions, real), lambda: bool(restarts(positions, real).any()))
    if is_packed:
        raise ValueError(reason)


def _key_that_needs_positions(layer: LayerAttention) -> str | None:
    if layer.mesh.sequence is not None:
        return f'"ds_attn.{"sequence" if layer.mesh.context is None else "context"}_parallel_size"'
    return '"ds_attn.branches"' if layer.settings.branches else None


def _as_in_our_layers(
    position_ids: Tensor | None, mask: Mask, layer: LayerAttention, q: Tensor
) -> tuple[Positions, Packing | None]:
    """For trees, and rows that ranks share: the model's own mask knows of neither."""
    key = _key_that_needs_positions(layer) or "a pipeline"
    real, size = mask.padding_mask, mask.rule.chunk_size
    if position_ids is None:
        raise ValueError(f"{key} needs position_ids for all keys: pass them, and no cache that holds tokens")
    if mask.rule.blocks is not None or mask.holes is not None:
        raise ValueError(f"{key} cannot be combined with image tokens, or with padding between tokens")
    if real is not None:  # also where it hides nothing, since all ranks must read equally many positions
        padded = position_ids
        position_ids = _once("unpadded", (padded, real), lambda: torch.where(real, padded, -1))
    positions = positions_of(position_ids, q, layer.mesh.sequence, layer.settings.branches)
    if size is None or (whole := positions.whole).max() < size:
        return positions, None
    if layer.settings.branches and ((whole.diff() <= 0) & (whole[..., 1:] > 0)).any():
        raise ValueError(
            f'"ds_attn.branches" cannot be combined with chunks: keep trees within {size} positions'
        )
    chunks = _once(size, (whole,), lambda: Packing.from_position_ids(whole.where(whole < 0, whole % size)))
    return positions, chunks
