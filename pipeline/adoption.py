"""Fits a PipelineModule that is already built to the config that `initialize` was given."""

import logging

from torch import nn

from ds_attn._deepspeed import public as deepspeed
from ds_attn._deepspeed.grid import make_topology, mesh_of
from ds_attn.config.deepspeed_json import DeepSpeedJson, precision_of, zero_stage_of
from ds_attn.config.paths import is_set, value_at
from ds_attn.config.section import Section
from ds_attn.parallel.mesh import Mesh
from ds_attn.pipeline.module import PipelineModule, Recipe
from ds_attn.pipeline.schedules import Schedule
from ds_attn.pipeline.stage import StageModule
from ds_attn.runtime.layers import our_parameters

logger = logging.getLogger("ds_attn")

# These reach across all ranks, or change gradients in ways that no single process would.
_REFUSED = (
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_nontrainable_weights",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.zenflow",
    "zero_optimization.reflow",
    "zero_optimization.offload_optimizer.super_offload",
    "compile.deepcompile",
)
_PARTITION_SIZE = "zero_optimization.zero_hpz_partition_size"


def adopt_module(
    module: deepspeed.PipelineModule, config: DeepSpeedJson, section: Section
) -> tuple[Mesh, list[nn.Parameter]]:
    """The module's mesh, and the parameters that must start out the same on all model ranks."""
    _refuse_inexact(config)
    stages = config.get("pipeline", {}).get("stages", "auto")
    if stages not in ("auto", module.num_stages) and module.global_rank == 0:
        logger.warning('"pipeline.stages" is %s, but the module was built with %s', stages, module.num_stages)
    _set_schedule(module, config, section)
    if isinstance(module, PipelineModule) and module.recipe.splits_weights:
        _check_same_recipe(module.recipe, config, section)
        return module.mesh, []
    whole = our_parameters(module)
    if section.tensor_parallel_size not in (1, module.model_ranks):
        _add_model_axis(module, section.tensor_parallel_size)
        whole = list(module.parameters())
    return mesh_of(module.mpu(), section.sequence_parallel_size, section.context_parallel_size), whole


def _refuse_inexact(config: DeepSpeedJson) -> None:
    refused = [key for key in _REFUSED if is_set(config, key)]
    refused += [_PARTITION_SIZE] if (value_at(config, _PARTITION_SIZE) or 1) > 1 else []
    if refused:
        raise ValueError(
            f'"{refused[0]}" cannot be made exact for a PipelineModule. Remove it: the rest works.'
        )
    autocast = config.get("torch_autocast", {})
    if autocast.get("enabled") and str(autocast.get("dtype")).removeprefix("torch.") != "bfloat16":
        raise ValueError(
            '"torch_autocast" in float16 cannot be made exact for a PipelineModule: each stage would '
            'keep its own loss scale. Use "dtype": "bfloat16" there, or "fp16": {"enabled": true} instead.'
        )


def _set_schedule(module: deepspeed.PipelineModule, config: DeepSpeedJson, section: Section) -> None:
    """It must fit the chunks that are already built."""
    schedule = Schedule.from_section(section, module.num_stages)
    if not isinstance(module, PipelineModule):
        if schedule.chunks_per_rank > 1:
            raise ValueError(
                f'the schedule "{schedule.name}" needs several chunks on each stage, and DeepSpeed\'s '
                "PipelineModule builds one. Build the model with ds_attn.pipeline.PipelineModule(..., "
                'config=config), or use "schedule": "zero_bubble" or "1f1b".'
            )
    elif module.owners != schedule.owners:
        raise ValueError(
            f'the model was built for the schedule "{module.schedule.name}" with {len(module.owners)} '
            f'chunks, and this config asks for "{schedule.name}" with {len(schedule.owners)}. Give the same '
            "config to the class or function that builds the model and to ds_attn.initialize."
        )
    if section.boundaries not in (None, built := tuple(map(int, module.parts))):
        raise ValueError(
            f'"ds_attn.boundaries" differs from those that the model was built with, {list(built)}. Give the '
            "config to ds_attn.pipeline.PipelineModule too, or remove the key."
        )
    schedule.check_fits(module.parts[-1], zero_stage_of(config))
    StageModule.adopt(module).schedule = schedule


def _check_same_recipe(recipe: Recipe, config: DeepSpeedJson, section: Section) -> None:
    differences = {
        '"ds_attn"': recipe.section != section,
        '"zero_optimization.stage"': zero_stage_of(recipe.config) == 3 and zero_stage_of(config) != 3,
        '"bf16" or "fp16"': precision_of(recipe.config) != precision_of(config),
    }
    for key, differs in differences.items():
        if differs:
            raise ValueError(
                f"the model's weights were split for a config whose {key} differs from this one's. Give the "
                "same config to the function that builds the model and to ds_attn.initialize."
            )


def _add_model_axis(module: StageModule, size: int) -> None:
    """Turn some of the replicas of each stage into model ranks."""
    old, new = module.topology(), make_topology(module.num_stages, size)
    ranks = range(module.world_size)
    if old.get_dim("model") > 1 or any(
        old.get_coord(rank).pipe != new.get_coord(rank).pipe for rank in ranks
    ):
        raise ValueError(
            f'"ds_attn.tensor_parallel_size" is {size}, which does not fit the module\'s topology of '
            f"{dict(zip(old.axes, old.dims, strict=True))}. Remove the key, or build with num_stages alone."
        )
    module.set_topology(new)
