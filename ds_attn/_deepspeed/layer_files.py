"""A pipeline's weights in a DeepSpeed checkpoint: one file a layer, whole under every ZeRO stage."""

import json
from pathlib import Path
from typing import Any

import deepspeed
import torch

from ds_attn._deepspeed.pipeline_module import StockModule

_TOPOLOGY = "ds_attn_layout.json"


def topology_of(engine: deepspeed.PipelineEngine) -> dict[str, Any]:
    """What the optimizer's files depend on."""
    return {
        "format": 1,
        "stage boundaries": [int(part) for part in engine.module.parts],
        "chunks' stages": list(engine.module.owners),
        "replicas": engine.dp_world_size,
        "model ranks": engine.module.model_ranks,
        "ZeRO stage": int(engine.zero_optimization_stage()),
    }


def saved_topology(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint of DeepSpeed's own engine."""
    if not (folder / _TOPOLOGY).is_file():
        return None
    saved = json.loads((folder / _TOPOLOGY).read_text())
    return {"chunks' stages": list(range(len(saved["stage boundaries"]) - 1))} | saved  # one chunk a stage


def save_layers(engine: deepspeed.PipelineEngine, folder: str, *, skip_frozen: bool) -> None:
    stage: StockModule = engine.module
    writers = engine.dp_world_size if stage.checkpoint_parallel_write_pipeline else 1
    engine.checkpoint_engine.makedirs(folder, exist_ok=True)
    if engine.global_rank == 0:
        Path(folder, _TOPOLOGY).write_text(json.dumps(topology_of(engine)))
    for index, layer in stage.own_layers():
        frozen = {name for name, parameter in layer.named_parameters() if not parameter.requires_grad}
        with deepspeed.zero.GatheredParameters(list(layer.parameters())):
            if engine.grid.get_data_parallel_rank() == index % writers:
                # Copies: a parameter is a view of ZeRO's flat buffer, and torch would save all of that.
                state = {
                    name: value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
                    for name, value in layer.state_dict().items()
                    if not (skip_frozen and name in frozen)
                }
                engine.checkpoint_engine.save(state, stage.layer_file(folder, index))


def load_layers(engine: deepspeed.PipelineEngine, folder: str, *, strict: bool) -> None:
    stage: StockModule = engine.module
    for index, layer in stage.own_layers():
        files = stage.layer_files(folder, index)
        if not files and (not stage.calls_directly(index) or not strict):
            continue  # DeepSpeed writes no file for a tied layer with a `forward_fn`; its other use has one
        if len(files) != stage.model_ranks:
            raise ValueError(
                f"{folder} has {len(files)} files for layer {index}, and this model has "
                f"{stage.model_ranks} model ranks. Load it with the layers and the model ranks that saved it."
            )
        state = engine.checkpoint_engine.load(
            files[engine.grid.get_slice_parallel_rank()], map_location="cpu"
        )
        with deepspeed.zero.GatheredParameters(list(layer.parameters()), modifier_rank=0):
            layer.load_state_dict(state, strict=strict)
