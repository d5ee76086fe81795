"""A Transformers model behind the interface that building, loading and saving use."""

import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Self
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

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
from ds_attn.models.slots import Slot
from ds_attn.models.transformers import skeleton
from ds_attn.models.transformers.adapters import add_adapters, choose_targets, plain_name
from ds_attn.models.transformers.dummy import build_dummy, without_gpu_kernels
from ds_attn.models.transformers.experts import adapt_experts, find_swiglu_experts
from ds_attn.models.transformers.fusion import apply_fusions, find_fusions
from ds_attn.models.transformers.layers import (
    EmbeddingOrHead,
    ModelLayer,
    is_tied,
    keys_for_attention,
    layer_makers,
)
from ds_attn.models.transformers.storage import ConvertingStorage
from ds_attn.models.transformers.tensor_plan import TensorPlan, read_tensor_plan
from ds_attn.models.transformers.trial import run_layers, try_model, undisturbed
from ds_attn.nn import attend


class TransformersArchitecture(Architecture):
    def __init__(self, config: Mapping[str, Any], changes: Changes | None = None) -> None:
        # No code is written beside the weights, so nothing may point to any.
        self._given = {key: value for key, value in config.items() if key != "auto_map"}
        self._traits = traits = try_model(self._given)
        parsed = skeleton.parse_config(self._given)
        self._text = text = parsed.get_text_config()
        self._changes = changes or Changes(text.vocab_size)
        self.vocab_size, self.hidden_size = self._changes.vocab_size, text.hidden_size
        self.max_length = max(getattr(text, "max_position_embeddings", None) or 0, 0) or None
        self.why_no_trees, self.media_tokens = traits.why_regrouped, traits.media_tokens
        self.config = self._with_vocabulary(self.vocab_size)
        self.config["architectures"] = config.get("architectures") or [
            skeleton.model_class_of(parsed).__name__
        ]
        traits.check(self._changes.section)

    def changed(self, changes: Changes) -> Self:
        return type(self)(self._given, changes)

    def _with_vocabulary(self, size: int) -> dict[str, Any]:
        config, old_size = copy.deepcopy(self._given), self._text.vocab_size
        if size != old_size:
            grown = [
                key
                for key, value in vars(self._text).items()
                if key.startswith("vocab_size") and value == old_size
            ]
            (config.get("text_config") or config).update(dict.fromkeys(grown, size))
        return config

    def _build(self, config: Mapping[str, Any]) -> PreTrainedModel:
        model = skeleton.build_skeleton(config, self._traits.attention, self._changes.dtype)
        # Transformers trains whatever it has read from files, even a table of positions that starts frozen.
        for parameter in model.parameters() if self._changes.headers else ():
            parameter.requires_grad_(parameter.is_floating_point())
        return model

    @functools.cached_property
    def _plain(self) -> PreTrainedModel:
        return self._build(self.config)

    @functools.cached_property
    def _adapted(self) -> PreTrainedModel:
        if self._changes.lora is None:
            return self._plain
        add_adapters(model := self._build(self.config), self._changes.lora, self.lora_targets())
        return model

    @functools.cached_property
    def _vocabulary(self) -> set[str]:
        """The tensors with a row for each token: those that would grow with the vocabulary."""
        larger = self._build(self._with_vocabulary(self.vocab_size + 1)).state_dict()
        state, outline = self._plain.state_dict(), self._traits.outline
        grown = {name for name, tensor in state.items() if tensor.shape[:1] != larger[name].shape[:1]}
        return grown | {f"{outline.embedding}.weight", f"{outline.head}.weight"}

    @functools.cached_property
    def storage(self) -> ConvertingStorage:  # type: ignore[override]
        return ConvertingStorage(self._plain, self._adapted, self._traits.outline.idle, self._changes.headers)

    @functools.cached_property
    def _dummy(self) -> PreTrainedModel:
        return build_dummy(self._given, "eager")

    def specs(self) -> list[LayerSpec]:
        with undisturbed():
            fusions, swiglu_experts = find_fusions(self._dummy), find_swiglu_experts(self._dummy)
        tensor_plan = self._tensor_plan

        def build(make: Any) -> ModelLayer:
            apply_fusions((layer := make()).tree, fusions)
            adapt_experts(layer.tree, swiglu_experts)
            layer.tensor_plan = tensor_plan
            return layer

        makers = [functools.partial(build, make) for make in layer_makers(self._adapted, self._traits)]
        specs: list[LayerSpec] = [MadeSpec(LayerSpec(ModelLayer), make) for make in makers]
        if is_tied(self._plain, self._traits.outline):
            specs[0] = specs[-1] = MadeTiedSpec(
                TiedLayerSpec("embedding", EmbeddingOrHead, tied_weight_attr=[]), makers[0]
            )
        return specs

    @functools.cached_property
    def _tensor_plan(self) -> TensorPlan | None:
        if (ranks := self._changes.section.tensor_parallel_size) == 1:
            return None
        try:
            with undisturbed(), without_gpu_kernels(self._dummy):
                return read_tensor_plan(self._plain, self._dummy, self._traits.outline, ranks)
        except ValueError as error:
            raise ValueError(
                f'"ds_attn.tensor_parallel_size" cannot apply to this {self._traits.name} model: {error}. '
                "Stages and ZeRO-3 also divide its weights."
            ) from error

    def costs(self, tensor_ranks: int, with_attention: bool = True) -> list[float]:
        outline = self._traits.outline
        *blocks, closing = outline.costs
        attention = attention_cost(self.hidden_size, self.max_length) if with_attention else 0
        head = self._plain.get_output_embeddings().weight.numel()
        blocks = [(cost + attention) / tensor_ranks for cost in blocks]
        return [0, outline.opening_cost, *blocks, closing, head]

    def slots(self, index: int, layer: nn.Module) -> Iterator[Slot]:
        assert isinstance(layer, ModelLayer)
        slots: dict[str, Slot] = {}
        for path, module in layer.tree.named_modules():
            for attribute, tensor in skeleton.own_tensors(module):
                name = plain_name(f"{path}.{attribute}".lstrip("."))
                name = self.storage.ties.get(name, name)
                split = layer.splits.get(tensor)
                slots.setdefault(name, Slot(module, attribute, (name,), name in self._vocabulary, split))
        return (slots[name] for name in sorted(slots))  # peft reorders the experts' parameters as it runs

    def materialize(self, layer: nn.Module, device: torch.device) -> None:
        assert isinstance(layer, ModelLayer)
        skeleton.materialize(layer.tree, self._adapted, device)

    def draw(self, layer: nn.Module, slots: list[Slot], seed: int) -> None:
        assert isinstance(layer, ModelLayer)  # its generator has been seeded with its index
        skeleton.initialize(layer.tree, self._adapted, {slot.tensor for slot in slots})

    def lora_targets(self) -> dict[str, Any]:
        assert self._changes.lora is not None
        return choose_targets(self._plain, self._traits.outline, self._changes.lora, self._changes.adapter)

    def attention_calls(self, section: Section) -> list[AttentionCall]:
        calls = []

        def note(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            kept = {key: value for key, value in options.items() if key not in ("packing", "bias", "sinks")}
            calls.append(AttentionCall(q.shape[2], q.shape[3], v.shape[3], kept))
            return v.new_zeros(*q.shape[:3], v.shape[3])

        one_rank = section.model_copy(
            update={"sequence_parallel_size": 1, "context_parallel_size": 1, "tensor_parallel_size": 1}
        )
        ids, traits = torch.arange(3, 10)[None], replace(self._traits, router_loss=None, media_tokens=())
        with undisturbed(), mock.patch.object(attend, "attention", note):
            dummy = build_dummy(self._given, traits.attention)
            for training in True, False:
                with without_gpu_kernels(dummy):
                    run_layers(dummy.train(training), traits, one_rank, ids, ids - 3)
        return calls

    def settings_from_section(self, layer: nn.Module) -> set[str]:
        assert isinstance(layer, ModelLayer)
        return keys_for_attention(layer.section)
