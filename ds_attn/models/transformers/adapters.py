"""LoRA on a Transformers model, through peft."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ds_attn.advice import how_to_install
from ds_attn.models.lora import Adapter, Lora, chosen_targets
from ds_attn.models.transformers.experts import expert_weights
from ds_attn.models.transformers.outline import Outline

_ADAPTER = "default"  # peft's name for a model's only one
_ROUTERS = {"gate", "router"}
_FUSED, _FUSED_PARTS = "gate_up_proj", ["gate_proj", "up_proj"]


def plain_name(name: str) -> str:
    """A name in a model with adapters, as it is in the model's files or the adapter's."""
    return name.replace(f".{_ADAPTER}.", ".") if ".lora_" in name else name.replace(".base_layer", "")


def choose_targets(
    skeleton: PreTrainedModel, outline: Outline, lora: Lora, adapter: Adapter | None
) -> dict[str, Any]:
    """The fields of peft's config. Experts share one parameter, which is a target by itself."""
    linears = [
        path for path in outline.linears if isinstance(skeleton.get_submodule(path), nn.Linear | Conv1D)
    ]
    if adapter is not None:
        modules = [path for path in linears if path in adapter.places]
        parameters = list(adapter.config.get("target_parameters") or ())
    else:
        linears = [path for path in linears if not _is_read_by_kernel(skeleton, path)]
        experts = [
            f"{path}.{name}"
            for path in outline.linears
            for name in expert_weights(skeleton.get_submodule(path))
        ]
        names = _chosen_names(lora, [_last(path) for path in linears + experts], type(skeleton).__name__)
        modules = [path for path in linears if _last(path) in names]
        modules = [path for path in modules if lora.targets or _ROUTERS.isdisjoint(path.split(".")[-2:])]
        parameters = [name for name in experts if _last(name) in names]
    if parameters and lora.dropout:
        raise ValueError("peft has no dropout on the experts' adapters: set it to 0, or name other targets")
    # Short names must select nothing else, such as a vision tower. peft would also apply them to the experts.
    short = sorted({_last(path) for path in modules})
    named = [
        name for name, _ in (*skeleton.named_modules(), *skeleton.named_parameters()) if _last(name) in short
    ]
    return {
        "target_modules": short if set(named) == set(modules) and not parameters else modules,
        "target_parameters": parameters or None,
        "fan_in_fan_out": any(isinstance(skeleton.get_submodule(path), Conv1D) for path in modules),
    }


def _chosen_names(lora: Lora, known: list[str], model: str) -> list[str]:
    if _FUSED in known and set(_FUSED_PARTS) <= set(lora.targets or ()):  # as the experts' files name them
        targets = [name for name in lora.targets or () if name in known or name not in _FUSED_PARTS]
        lora = replace(lora, targets=[*targets, _FUSED])
    return chosen_targets(lora, list(dict.fromkeys(known)), model)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _is_read_by_kernel(skeleton: nn.Module, path: str) -> bool:
    """Mamba's fused kernels take these projections' weights, and would pass an adapter by."""
    parent = skeleton.get_submodule(path.rpartition(".")[0])
    return hasattr(parent, "A_log") and hasattr(parent, "D") and _last(path) != "in_proj"


def add_adapters(skeleton: PreTrainedModel, lora: Lora, targets: Mapping[str, Any]) -> None:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"LoRA on this model needs peft: {how_to_install('peft')}") from error
    config = peft.LoraConfig(
        **{"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, **targets}
    )
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, skeleton, _ADAPTER)


def weight_changes(adapted: nn.Module) -> dict[str, Callable[[Mapping[str, Tensor]], Tensor]]:
    """For each weight that has an adapter, a function from the adapters' tensors to what they add to it."""
    return {
        plain_name(f"{path}.{getattr(module, 'parameter_name', 'weight')}"): functools.partial(
            _change, path, module
        )
        for path, module in adapted.named_modules()
        if hasattr(module, "get_delta_weight")
    }


def _change(path: str, wrapper: nn.Module, adapters: Mapping[str, Tensor]) -> Tensor:
    # peft gives the change the weight's device and dtype.
    hollow = {id(p): nn.Parameter(torch.zeros(()).expand(p.shape)) for p in wrapper.parameters()}
    copied: Any = copy.deepcopy(wrapper, hollow)
    for matrix in "lora_A", "lora_B":
        getattr(copied, matrix)[_ADAPTER].weight.data = adapters[f"{path}.{matrix}.weight"].float()
    with torch.no_grad():
        return copied.get_delta_weight(_ADAPTER)
