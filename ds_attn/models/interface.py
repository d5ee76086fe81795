"""What building, loading and saving need to know of a model, whichever layers it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ds_attn._deepspeed.public import LayerSpec, TiedLayerSpec
from ds_attn.config.section import Section
from ds_attn.models.lora import Adapter, Lora
from ds_attn.models.slots import Slot
from ds_attn.models.storage import Storage

_TYPICAL_KEYS = 1024  # that a query sees in packed text


@dataclass(frozen=True)
class Changes:
    """How the model in training differs from its config.json."""

    vocab_size: int
    lora: Lora | None = None
    adapter: Adapter | None = None  # a trained one, which says where LoRA's matrices are
    headers: Mapping[str, Tensor] | None = None  # the pretrained files' tensors, on the meta device
    section: Section = field(default_factory=Section)
    dtype: torch.dtype = torch.float32


class AttentionCall(NamedTuple):
    heads: int
    head_dim: int
    value_dim: int
    options: dict[str, Any]  # keywords of `ds_attn.attention`


class MadeSpec(LayerSpec):
    """Stands for `spec`, but has `make` build its layer."""

    def __init__(self, spec: LayerSpec, make: Callable[[], nn.Module]) -> None:
        self.__dict__ = vars(spec) | {"make": make}

    def build(self, log: bool = False) -> nn.Module:
        return self.make()


class MadeTiedSpec(MadeSpec, TiedLayerSpec):
    pass


class Architecture(ABC):
    config: dict[str, Any]  # to write as config.json
    vocab_size: int
    hidden_size: int
    max_length: int | None
    storage: Storage
    why_no_trees: str | None = None  # if it cannot take trees. Every model takes packed documents
    media_tokens: tuple[int, ...] = ()  # which stand for images and sounds, and which no row may hold
    adds_sinks = False  # whether its sinks come from the JSON section, so that they train under LoRA too

    @abstractmethod
    def changed(self, changes: Changes) -> "Architecture": ...

    @abstractmethod
    def specs(self) -> list[LayerSpec]:
        """The pipeline's layers. They are built on the meta device, with any LoRA adapters."""

    @abstractmethod
    def costs(self, tensor_ranks: int, with_attention: bool = True) -> list[float]:
        """Each layer's multiplications per token, on one rank. Attention's are those of packed text."""

    @abstractmethod
    def slots(self, index: int, layer: nn.Module) -> Iterator[Slot]:
        """The tensors of the layer that `specs` puts at `index`."""

    def all_slots(self) -> list[Slot]:
        """Those of the whole model, on the meta device."""
        return [slot for index, spec in enumerate(self.specs()) for slot in self.slots(index, spec.build())]

    def materialize(self, layer: nn.Module, device: torch.device) -> None:
        """Give a layer memory. Its slots are filled afterwards."""
        layer.to_empty(device=device)

    @abstractmethod
    def draw(self, layer: nn.Module, slots: list[Slot], seed: int) -> None:
        """Give these slots of the layer their random initial values, which depend on no topology."""

    @abstractmethod
    def lora_targets(self) -> dict[str, Any]:
        """The fields of peft's config that say where the adapters are."""

    @abstractmethod
    def attention_calls(self, section: Section) -> list[AttentionCall]:
        """What the model asks of `ds_attn.attention` on one rank, in training and in evaluation."""

    @abstractmethod
    def settings_from_section(self, layer: nn.Module) -> set[str]:
        """The keys of the JSON section that have changed this layer's attention."""


def attention_cost(width: int, max_length: int | None, window: object = None) -> int:
    """Multiplications per token, beside the projections. `width` is that of all heads together."""
    limits = [_TYPICAL_KEYS, max_length and max_length // 2, window]
    return 2 * width * min(limit for limit in limits if isinstance(limit, int))
