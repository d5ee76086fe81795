"""A config.json as a Transformers model on the meta device, and how parts of it come to life."""

import copy
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import guard_torch_init_functions

from ds_attn.advice import nearest

# They would change what the blocks return. The routers' logits are taken by hooks.
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


def parse_config(contents: Mapping[str, Any]) -> PreTrainedConfig:
    model_type = str(contents.get("model_type"))
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f'Transformers {transformers.__version__} has no "model_type" {model_type!r}, and no remote code '
            f"runs. A later version may. "
            f"The nearest is {nearest(model_type, transformers.CONFIG_MAPPING.keys())!r}."
        )
    try:
        fields = PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(contents)))  # such as infinity
        return transformers.CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:  # its validators' errors share no base class
        raise ValueError(f"Transformers cannot read this {model_type} config: {error}") from error


def model_class_of(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that `AutoModelForCausalLM` loads or, without one, the class that also takes images."""
    mappings: Any = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    named = set(config.architectures or ())
    if named - {known.__name__ for known in classes} and type(config) in transformers.MODEL_MAPPING:
        bare: Any = transformers.MODEL_MAPPING[type(config)]
        named.discard(getattr(bare, "__name__", None))  # it lacks only a tied head
    if not classes or named - {known.__name__ for known in classes}:
        here = f", here {classes[0].__name__}" if classes else ""
        raise ValueError(
            f'Unsupported architecture {" ".join(sorted(named))} with "model_type" {config.model_type!r}: '
            f"only causal language models train in stages{here}."
        )
    return classes[0]


def build_skeleton(
    contents: Mapping[str, Any], attention: str, dtype: torch.dtype = torch.float32, **options: Any
) -> PreTrainedModel:
    config = parse_config(contents)
    model_class, text = model_class_of(config), getattr(config, "text_config", None) or config
    if model_class.config_class is type(text):
        config = text
    for part in config, text:
        for flag in _EXTRA_OUTPUTS:
            if getattr(part, flag, False):
                setattr(part, flag, False)
        part.return_dict = True
    chosen = attention if config is text else {"": attention, "text_config": attention}
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation=chosen, dtype=dtype, **options)
    _keep_constants_in_fp32(model)
    return model


def _keep_constants_in_fp32(model: PreTrainedModel) -> None:
    """As Transformers loads them: rounding a router's bias would choose other experts.

    They become buffers, since DeepSpeed casts every parameter.
    """
    patterns = model._keep_in_fp32_modules_strict or ()
    for path, module in model.named_modules():
        for name, tensor in list(own_tensors(module)):
            is_constant = tensor.is_floating_point() and not tensor.requires_grad
            if is_constant and any(re.search(pattern, f"{path}.{name}") for pattern in patterns):
                delattr(module, name)
                module.register_buffer(name, tensor.detach().float())


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that files hold, without those of submodules."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def replace_tensors(tree: nn.Module, replacements: Mapping[Tensor, Tensor]) -> None:
    """Unlike `to_empty`, this keeps tied tensors tied."""
    for module in tree.modules():
        for held in module._parameters, module._buffers:
            held.update({name: replacements[old] for name, old in held.items() if old in replacements})  # type: ignore[arg-type, index, misc]


def materialize(
    tree: nn.Module, skeleton: PreTrainedModel, device: torch.device, stored: bool = True
) -> None:
    """Compute the buffers that no file holds, such as rotary frequencies. `stored` allocates the rest."""
    in_files = {tensor for module in tree.modules() for _, tensor in own_tensors(module)}
    computed = {
        buffer: torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device=device)
        for buffer in tree.buffers()
        if buffer not in in_files
    }
    replace_tensors(tree, computed)
    initialize(tree, skeleton, set(computed.values()))
    for tensor in in_files if stored else ():
        empty = torch.zeros_like(tensor, device=device)
        is_parameter = isinstance(tensor, nn.Parameter)
        computed[tensor] = nn.Parameter(empty, tensor.requires_grad) if is_parameter else empty
    replace_tensors(tree, computed)


@torch.no_grad()
def initialize(tree: nn.Module, skeleton: PreTrainedModel, wanted: Collection[Tensor]) -> None:
    """Give the wanted tensors Transformers' values for a new model. `tree` has the model's names.

    They are lent to the skeleton meanwhile, since a model may set its blocks' tensors from above.
    """
    blanks = _tensors_by_name(skeleton)
    lent = {blanks[name]: tensor for name, tensor in _tensors_by_name(tree).items() if tensor in wanted}

    def visit(module: nn.Module, model: PreTrainedModel) -> None:
        model = module if isinstance(module, PreTrainedModel) else model
        if any(tensor in wanted for tensor in itertools.chain(module.parameters(), module.buffers())):
            for child in module.children():
                visit(child, model)
            model._init_weights(module)

    if not lent:
        return
    replace_tensors(skeleton, lent)
    try:
        for tensor in _tensors_by_name(skeleton).values():
            tensor._is_hf_initialized = tensor not in wanted  # type: ignore[attr-defined]
        with guard_torch_init_functions():
            visit(skeleton, skeleton)
    finally:
        replace_tensors(skeleton, {tensor: blank for blank, tensor in lent.items()})


def _tensors_by_name(tree: nn.Module) -> dict[str, Tensor]:
    return dict([*tree.named_parameters(remove_duplicate=False), *tree.named_buffers(remove_duplicate=False)])


def copy_parts(model: PreTrainedModel, paths: Collection[str]) -> nn.Module:
    """Copies of these modules, under the names that they have in the model."""
    tree, shared = nn.Module(), _shared(model)
    for path in paths:
        if not any(path.startswith(f"{other}.") for other in paths):
            parent, (*ancestors, name) = tree, path.split(".")
            for ancestor in ancestors:
                if ancestor not in parent._modules:
                    parent.add_module(ancestor, nn.Module())
                parent = parent.get_submodule(ancestor)
            parent.add_module(name, copy.deepcopy(model.get_submodule(path), shared))
    return tree


def copy_without(model: PreTrainedModel, stand_ins: Mapping[str, nn.Module]) -> PreTrainedModel:
    """A copy of the model in which other modules stand at these paths. It holds none of their parameters."""
    replaced = _shared(model)
    for path, stand_in in stand_ins.items():
        module = model.get_submodule(path)
        replaced |= {id(module): stand_in} | dict.fromkeys(map(id, module.parameters()))
    return copy.deepcopy(model, replaced)


def _shared(model: PreTrainedModel) -> dict[int, Any]:
    """For `deepcopy`: the configs, and tensors that have values, are not copied."""
    shared: list[Any] = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not next(model.parameters()).is_meta:
        shared += [*model.parameters(), *model.buffers()]
    return {id(value): value for value in shared}
