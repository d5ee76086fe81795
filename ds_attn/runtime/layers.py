"""Hands the JSON section and the process groups to the layers that take them."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ds_attn._deepspeed.keys import warn_once
from ds_attn._deepspeed.parameters import is_sharded, is_split
from ds_attn._deepspeed.pipeline_module import StockModule
from ds_attn.config.section import Section
from ds_attn.config.settings import Settings
from ds_attn.nn.attention import Attention
from ds_attn.parallel.collectives import gather_objects
from ds_attn.parallel.mesh import Mesh


def number_layers(model: nn.Module, section: Section, mesh: Mesh) -> None:
    """Give each `Attention` without a `layer_index` its place in the whole model.

    For a PipelineModule this is collective: a stage knows only its own layers.
    """
    if not section.layers:
        return
    # A PipelineModule registers its tied layers first, but calls them in their place.
    layers = model.own_layers() if isinstance(model, StockModule) else []
    places: dict[Attention, tuple[int, int]] = {}
    for index, layer in (*layers, (layers[-1][0] if layers else 0, model)):
        for module in layer.modules():
            if isinstance(module, Attention):
                places.setdefault(module, (index, len(places)))
    everyone = sorted(place for own in gather_objects(list(places.values()), mesh.pipeline) for place in own)
    for attention, place in places.items():
        if attention.layer_index is None:
            attention.layer_index = everyone.index(place)


def check_section_has_readers(model: nn.Module, section: Section) -> None:
    """After the layers are configured. Collective, because a stage may have no attention."""
    keys = section.model_dump(include={*Settings.model_fields, "layers"}, exclude_defaults=True)
    if not keys and section.row_ranks == 1:
        return
    has_reader = any(isinstance(one, Attention) or hasattr(one, "ds_attn_layer") for one in model.modules())
    if any(gather_objects(has_reader, dist.group.WORLD)):
        return
    if section.row_ranks > 1:
        key = "sequence_parallel_size" if section.sequence_parallel_size > 1 else "context_parallel_size"
        raise ValueError(
            f'"ds_attn.{key}" needs ds_attn.Attention or attn_implementation="ds_attn", and the model has '
            "neither: any other attention would see only its own rank's tokens. Use one, or remove the key."
        )
    warn_once(
        f'"ds_attn": {", ".join(keys)} will do nothing. Only ds_attn.Attention, the pipeline layers built on '
        'it and attn_implementation="ds_attn" read these keys, and the model has none.'
    )


def check_something_is_split(model: nn.Module, section: Section) -> None:
    """After the layers are configured. Collective, because a stage may have nothing to split."""
    if section.tensor_parallel_size == 1:
        return
    if not any(gather_objects(any(map(is_split, model.parameters())), dist.group.WORLD)):
        warn_once(
            '"ds_attn.tensor_parallel_size" splits none of this model\'s layers, so all model ranks do '
            "the same work. Remove the key to make replicas of them."
        )


def configure_layers(model: nn.Module, section: Section, mesh: Mesh) -> None:
    """Call `configure_ds_attn` on each submodule that has it, parents first."""
    for module in list(model.modules()):
        if hasattr(type(module), "configure_ds_attn"):
            module.configure_ds_attn(section, mesh)  # type: ignore[operator]


def our_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of this package's layers, which are whole until they are configured."""
    ours = (
        module
        for module in model.modules()
        if type(module).__module__.startswith("ds_attn.") and not isinstance(module, StockModule)
    )
    return list(dict.fromkeys(parameter for module in ours for parameter in module.parameters()))


@torch.no_grad()
def share_between_model_ranks(parameters: Iterable[nn.Parameter], mesh: Mesh, device: torch.device) -> None:
    """Give every model rank the first one's weights and random state, however each was seeded.

    They compute the same between the layers that are split, dropout included.
    """
    if mesh.tensor is None:
        return
    states: list[Any] = [
        torch.get_rng_state(),
        torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    ]
    dist.broadcast_object_list(states, group=mesh.tensor, group_src=0)
    torch.set_rng_state(states[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[1], device)
    for parameter in parameters:
        if is_split(parameter):
            continue
        if is_sharded(parameter):
            raise ValueError(
                'a model built under deepspeed.zero.Init cannot be split by "ds_attn.tensor_parallel_size" '
                "afterwards. Build it outside zero.Init: initialize shards it."
            )
        value = parameter.detach().to(device).contiguous()
        dist.broadcast(value, group=mesh.tensor, group_src=0)
        parameter.copy_(value)
