"""What each layer of a pipeline holds and computes, read from its modules on the meta device."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ds_attn.config.section import Section
from ds_attn.models.interface import Architecture, Changes, attention_cost
from ds_attn.models.lora import Lora
from ds_attn.nn.fast import HIGHEST_GATE_RANK
from ds_attn.nn.linear import AdaptableLinear
from ds_attn.pipeline.layers import AttentionLayer, MlpLayer


class Role(enum.Enum):
    EMBEDDING = enum.auto()
    BLOCK = enum.auto()  # a whole one, or its attention or its MLP
    HEAD = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Footprint:
    """Activations are counted in values a token. `saved` ones last until the backward pass."""

    role: Role
    tensors: Mapping[str, tuple[int, bool]]  # by name: the elements, and whether they train
    cost: float  # multiplications a token, as stages are balanced
    saved: int = 0
    needless: int = 0  # the part of `saved` that is inputs of frozen matrices, and that no adapter saves
    wide: int = 0  # the part of `saved` that a dense MLP spares by working in tiles
    scratch: int = 0  # more, during the backward pass
    deferred: int = 0  # the gradients that wait between the halves of a split backward pass
    attention: int = 0  # the width of attention's output
    keys: int = 0  # of the keys and the values together

    def elements(self, only_trained: bool = False) -> int:
        return sum(size for size, trains in self.tensors.values() if trains or not only_trained)


@dataclass(frozen=True)
class Model:
    layers: tuple[Footprint, ...]
    hidden_size: int
    vocab_size: int
    layers_per_block: int
    key_value_heads: int | None  # None if its rows cannot be shared among ranks
    is_lora: bool
    typical_attention: float  # the part of a layer's `cost` for each value of its `attention`

    @classmethod
    def of(cls, architecture: Architecture, lora: Lora | None) -> "Model":
        architecture = architecture.changed(Changes(architecture.vocab_size, lora, dtype=torch.bfloat16))
        text = architecture.config.get("text_config") or architecture.config
        hidden, costs = architecture.hidden_size, architecture.costs(1)
        modules = [spec.build() for spec in architecture.specs()]
        layers = []
        for index, module in enumerate(modules):
            tensors = {
                slot.names[0]: (slot.tensor.numel(), slot.is_adapter if lora else slot.tensor.requires_grad)
                for slot in architecture.slots(index, module)
            }
            role = {0: Role.EMBEDDING, len(modules) - 1: Role.HEAD}.get(index, Role.OTHER)
            plain = Footprint(role, tensors, costs[index], saved=0 if index == 0 else hidden)
            layer = _with_activations(plain, module, hidden, text) if role is Role.OTHER else plain
            layers.append(replace(layer, needless=_needless_inputs(module, lora)) if lora else layer)
        heads = _size(text, "num_key_value_heads", "num_attention_heads") or 1
        return cls(
            tuple(layers),
            hidden,
            architecture.vocab_size,
            2 if any(isinstance(module, MlpLayer) for module in modules) else 1,
            heads if _can_share_rows(architecture) else None,
            lora is not None,
            attention_cost(1, architecture.max_length),
        )

    def elements(self) -> int:
        return sum(
            {name: size for layer in self.layers for name, (size, _) in layer.tensors.items()}.values()
        )


def _with_activations(plain: Footprint, layer: nn.Module, hidden: int, text: Mapping[str, Any]) -> Footprint:
    if isinstance(layer, AttentionLayer):
        attention = layer.attention
        width = attention.num_heads * attention.head_dim
        keys = 2 * attention.num_kv_heads * attention.head_dim
        normed = width + keys // 2 if attention.q_norm is not None else 0
        return replace(
            plain,
            role=Role.BLOCK,
            saved=(3 if layer.post_norm else 2) * hidden + 2 * width + keys + normed,
            scratch=3 * hidden + keys + 4 * width,  # with the kernel's sum of dQ in fp32
            deferred=hidden + width + keys,
            attention=width,
            keys=keys,
        )
    if isinstance(layer, MlpLayer):
        wide = 3 * layer.mlp.intermediate_size
        own = (2 if layer.post_norm else 1) * hidden + wide
        return replace(
            plain,
            role=Role.BLOCK,
            saved=hidden + own,
            wide=own,
            scratch=hidden + wide,
            deferred=hidden + 2 * wide // 3,
        )
    return _of_transformers_block(plain, layer, hidden, text)


def _needless_inputs(layer: nn.Module, lora: Lora) -> int:
    """Attention saves its output whether or not the projection after it does."""
    linears: list[AdaptableLinear] = []
    if isinstance(layer, AttentionLayer):
        linears = [layer.attention.qkv_proj]
    elif isinstance(layer, MlpLayer):
        linears = [layer.mlp.gate_up_proj, layer.mlp.down_proj]
        is_fused = layer.post_norm is None and linears[0].bias is None and not lora.dropout
        if is_fused and lora.rank <= HIGHEST_GATE_RANK and [len(one.adapters) for one in linears] == [2, 1]:
            return layer.mlp.intermediate_size  # the gate's backward kernel makes its output again
    return sum(linear.in_features for linear in linears if not linear.adapters)


def _of_transformers_block(
    plain: Footprint, layer: nn.Module, hidden: int, text: Mapping[str, Any]
) -> Footprint:
    """From its matrices alone: what goes into or comes out of each is saved."""
    routed = _size(text, "num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_topk") or 2
    inner = width = experts = 0
    for name, matrix in layer.named_parameters():
        if matrix.ndim < 2 or "lora_" in name or "bias" in name or "conv" in name:
            continue
        other = matrix.shape[-2:].numel() // hidden if hidden in matrix.shape[-2:] else len(matrix)
        if matrix.ndim > 2:  # each token is copied for each of its experts
            experts += routed * (other + hidden)
        elif "attn" in name or "attention" in name:
            width += other
        else:
            inner += other
    if not (inner or width or experts):
        return plain
    attention = min(width, _size(text, "num_attention_heads") * _size(text, "head_dim") or hidden)
    # A fused SwiGLU saves no activation's output, and a fused norm no copy of its input.
    classes = " ".join(type(module).__name__ for module in layer.modules())
    wide = inner if "SiLU" in classes else inner * 4 // 3
    is_swiglu = any(vars(module).get("runs_as_swiglu") for module in layer.modules())
    of_experts = (experts - routed * hidden * 5 // 4 * is_swiglu) * 4 // 3  # ours keep no expert's output
    saved = (4 if "RMSNorm" in classes else 6) * hidden + width * 3 // 2 + wide + of_experts
    return replace(
        plain,
        role=Role.BLOCK,
        saved=saved,
        wide=wide,
        scratch=3 * hidden + max(inner, 2 * width, experts),
        deferred=2 * hidden + inner + width + experts,
        attention=attention,
        keys=max(width - 2 * attention, 0),
    )


def _size(config: Mapping[str, Any], *keys: str) -> int:
    """Under the first key that has one, or 0."""
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)


def _can_share_rows(architecture: Architecture) -> bool:
    try:
        architecture.changed(Changes(architecture.vocab_size, section=Section(context_parallel_size=2)))
    except ValueError:
        return False
    return True
