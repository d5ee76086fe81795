"""What a built model knows about itself, in order to load and save its weights."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_attn.models.files import StoredTensors
from ds_attn.models.interface import Architecture, Changes
from ds_attn.models.lora import Lora, adapter_config
from ds_attn.models.slots import Slot
from ds_attn.parallel.mesh import Mesh
from ds_attn.runtime.frozen_rows import freeze_rows


@dataclass
class Decoder:
    architecture: Architecture
    changes: Changes
    trained_tokens: range | None = None  # the vocabulary's rows that train, unless all or none do
    adapter_has_rows: bool = False  # only those rows, in place of the whole embedding and head
    source: str | None = None  # the pretrained model's name or folder
    pretrained: StoredTensors | None = None  # open, if an export needs more of it than has been trained
    code: Path | None = None  # the folder of a model's remote code, which an export needs too
    generation_config: dict[str, Any] | None = None
    mesh: Mesh = field(default_factory=Mesh)
    layers: dict[int, nn.Module] = field(default_factory=dict)  # this rank's, by their place in the model

    @property
    def lora(self) -> Lora | None:
        return self.changes.lora

    def adopt(self, index: int, layer: nn.Module) -> list[Slot]:
        """Note a new layer of this rank, decide what trains in it, and return its slots."""
        self.layers[index] = layer
        slots = list(self.architecture.slots(index, layer))
        for slot in slots if self.lora else ():
            if isinstance(slot.tensor, nn.Parameter):
                slot.tensor.requires_grad_(self._trains_with_lora(slot))
        return slots

    def _trains_with_lora(self, slot: Slot) -> bool:
        if slot.is_vocabulary and self.trained_tokens is not None:
            return slot.tensor.ndim > 1 or not self.adapter_has_rows  # peft has no rows of a bias
        in_adapter = self.changes.adapter is not None and slot.names[0] in self.changes.adapter.names
        return slot.is_adapter or in_adapter or (slot.attribute == "sinks" and self.architecture.adds_sinks)

    def freeze_other_tokens(self) -> None:
        trained, size = self.trained_tokens, self.architecture.vocab_size
        if trained is not None and len(trained) < size:
            tokens = torch.arange(size)
            for slot in self.slots():
                if slot.is_vocabulary and isinstance(slot.tensor, nn.Parameter):
                    freeze_rows(slot.tensor, (tokens < trained.start) | (tokens >= trained.stop))

    def slots(self) -> Iterator[Slot]:
        return (slot for layer in self.layers.items() for slot in self.architecture.slots(*layer))

    def adapter_config(self) -> dict[str, Any]:
        assert self.lora is not None
        config = adapter_config(self.lora, self.source) | self.architecture.lora_targets()
        if self.changes.adapter is not None:
            config["modules_to_save"] = self.changes.adapter.config.get("modules_to_save")
        if self.adapter_has_rows and self.trained_tokens:
            slots = (slot for slot in self.architecture.all_slots() if slot.is_vocabulary)
            tables = (slot.names[0].removesuffix(".weight") for slot in slots if slot.tensor.ndim > 1)
            config["trainable_token_indices"] = {table: list(self.trained_tokens) for table in tables}
        return config


def decoder_of(engine_or_module: nn.Module) -> Decoder:
    module = getattr(engine_or_module, "module", engine_or_module)
    if not isinstance(decoder := getattr(module, "ds_attn_decoder", None), Decoder):
        raise TypeError(
            f"This {type(module).__name__} was not built by ds_attn.pipeline.from_pretrained or from_config, "
            "so its parameters have no names in Transformers"
        )
    return decoder
