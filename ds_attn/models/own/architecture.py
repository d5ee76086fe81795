"""A family as a list of our layers, and which of Transformers' tensors each parameter is stored as."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from ds_attn._deepspeed.public import LayerSpec, TiedLayerSpec
from ds_attn.config.section import Section
from ds_attn.models.interface import (
    Architecture,
    AttentionCall,
    Changes,
    MadeSpec,
    MadeTiedSpec,
    attention_cost,
)
from ds_attn.models.lora import chosen_targets
from ds_attn.models.own import phi3_small
from ds_attn.models.own.families import Family
from ds_attn.models.own.options import check_fields, family_of, read_options
from ds_attn.models.slots import Slot
from ds_attn.models.storage import Storage
from ds_attn.nn.attention import Attention
from ds_attn.nn.linear import AdaptableLinear
from ds_attn.nn.norm import RmsNorm
from ds_attn.nn.sharding import Shardable
from ds_attn.parallel.mesh import Mesh
from ds_attn.pipeline.layers import AttentionLayer, EmbeddingLayer, MlpLayer

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass
class OwnArchitecture(Architecture):
    family: Family
    config: dict[str, Any]
    options: dict[str, Any]  # for the family's `specs`
    initial_std: float
    max_length: int
    changes: Changes | None = None
    adds_sinks = True

    def __post_init__(self) -> None:
        self.vocab_size, self.hidden_size = self.options["vocab_size"], self.options["hidden_size"]
        self._specs = self.family.specs(**self.options)
        self._prefixes, block = [], None  # of each layer's names in the files
        for spec in self._specs:
            block = spec.module_kwargs.get("layer_index", block)  # an MLP is in its attention's block
            in_block = issubclass(spec.typename, AttentionLayer | MlpLayer)
            self._prefixes.append(f"model.layers.{block}." if in_block else "")
        changes = self.changes or Changes(self.vocab_size)
        self._lora, self._adapter = changes.lora, changes.adapter
        self._targets = (
            chosen_targets(self._lora, self.family.projections, self.family.name) if self._lora else []
        )
        # Remote code expects the rotary frequencies among the weights.
        stored = changes.headers or () if self.family.is_remote_code else ()
        ties = {HEAD: EMBEDDING} if isinstance(self._specs[0], TiedLayerSpec) else {}
        self.storage = Storage(ties, [name for name in stored if name.endswith(".inv_freq")])

    @classmethod
    def read(cls, config: Mapping[str, Any], ignore_fields: Collection[str]) -> Self:
        family = family_of(config)
        check_fields(config, family, ignore_fields)
        # Only where an export cannot do without is code written beside the weights, and pointed to.
        exported = {key: value for key, value in config.items() if key != "auto_map" or family.is_remote_code}
        exported["architectures"] = [family.name]
        fields = {key: value for key, value in config.items() if key not in ignore_fields}
        read = phi3_small.read_options(fields) if family.is_remote_code else read_options(fields, family)
        return cls(family, exported, *read)

    def changed(self, changes: Changes) -> Self:
        stored = {*(changes.headers or ()), *(changes.adapter.names if changes.adapter else ())}

        def has_sinks(block: int) -> bool:  # `initialize` would add them too late for a `load_weights`
            in_files = f"model.layers.{block}.self_attn.sinks" in stored
            return changes.section.settings_of_layer(block).sinks or in_files

        size = {"vocab_size": changes.vocab_size}
        layers = [
            options | {"sinks": True} if has_sinks(block) else options
            for block, options in enumerate(self.options["layers"])
        ]
        options = self.options | size | {"layers": layers}
        return replace(self, config=self.config | size, options=options, changes=changes)

    def specs(self) -> list[LayerSpec]:
        return [
            (MadeTiedSpec if isinstance(spec, TiedLayerSpec) else MadeSpec)(spec, partial(self._make, index))
            for index, spec in enumerate(self._specs)
        ]

    def _make(self, index: int) -> nn.Module:
        with torch.device("meta"):
            layer, lora = self._specs[index].build(), self._lora
        for module, names in list(self._stored_modules(index, layer)) if lora else ():
            for part, path in enumerate(names):
                name = path.rpartition(".")[2]
                is_target = name in self._targets and (not self._adapter or path in self._adapter.places)
                if lora and isinstance(module, AdaptableLinear) and is_target:
                    parts = range(part, part + 1) if len(names) > 1 else range(len(module.parts))
                    module.add_adapter(name, parts, lora.rank, lora.scale, lora.dropout)
        return layer

    def costs(self, tensor_ranks: int, with_attention: bool = True) -> list[float]:
        def cost(layer: nn.Module) -> float:
            total = sum(parameter.numel() for parameter in layer.parameters())
            if isinstance(layer, AttentionLayer) and with_attention:
                width = layer.attention.num_heads * layer.attention.head_dim
                total += attention_cost(width, self.max_length, layer.attention.settings.window)
            return total / tensor_ranks if isinstance(layer, AttentionLayer | MlpLayer) else total

        # The embedding only looks rows up.
        return [0, *(cost(self._make(index)) for index in range(1, len(self._specs)))]

    def slots(self, index: int, layer: nn.Module) -> Iterator[Slot]:
        for module, names in self._stored_modules(index, layer):
            splits = {}
            if isinstance(module, Shardable) and (group := module.tensor_group) is not None:
                splits = {name: (split, group) for name, split in module.splits().items()}
            for attribute, _ in module.named_parameters(recurse=False):
                if attribute.startswith("lora_"):
                    matrix, target = attribute[: len("lora_A")], attribute[len("lora_A_") :]
                    (name,) = (name for name in names if name.endswith(f".{target}"))
                    yield Slot(module, attribute, (f"{name}.{matrix}.weight",), split=splits.get(attribute))
                else:
                    stored = tuple(f"{name}.{attribute}" for name in names)
                    yield Slot(
                        module, attribute, stored, stored[0] in (EMBEDDING, HEAD), splits.get(attribute)
                    )

    def _stored_modules(self, index: int, layer: nn.Module) -> Iterator[tuple[nn.Module, tuple[str, ...]]]:
        """Each module of the layer that has parameters, with the Transformers modules that it stands for."""
        for path, module in layer.named_modules(prefix=type(layer).__name__):
            if next(module.parameters(recurse=False), None) is not None:
                yield module, tuple(self._prefixes[index] + name for name in self.family.names[path])

    @torch.no_grad()
    def draw(self, layer: nn.Module, slots: list[Slot], seed: int) -> None:
        for slot in slots:
            if isinstance(slot.module, RmsNorm):
                slot.tensor.fill_(0 if slot.module.zero_centered else 1)
            elif isinstance(slot.module, nn.LayerNorm):
                slot.tensor.fill_(slot.attribute == "weight")
            elif slot.attribute == "weight":
                slot.tensor.normal_(std=self.initial_std, generator=slot.generator(seed))
                if isinstance(slot.module, EmbeddingLayer) and slot.module.padding_idx is not None:
                    slot.tensor[slot.module.padding_idx] = 0
            else:
                slot.tensor.zero_()

    def lora_targets(self) -> dict[str, Any]:
        return {"target_modules": sorted(self._adapter.places) if self._adapter else self._targets}

    def attention_calls(self, section: Section) -> list[AttentionCall]:
        calls = []
        for layer in (module for spec in self.specs() for module in spec.build().modules()):
            if isinstance(layer, Attention):
                layer.configure_ds_attn(section, Mesh())
                for training in True, False:
                    options = layer.train(training).call_options() | {"sinks": None}
                    calls.append(AttentionCall(layer.num_heads, layer.head_dim, layer.head_dim, options))
        return calls

    def settings_from_section(self, layer: nn.Module) -> set[str]:
        return {
            key
            for module in layer.modules()
            if isinstance(module, Attention)
            for key, value in module.settings
            if value and (key == "sinks" or key not in module.given.model_fields_set)
        }
