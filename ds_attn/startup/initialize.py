"""`ds_attn.initialize`: check the config, configure the layers, and have DeepSpeed build our engine."""

import argparse
import functools
import logging
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ds_attn._deepspeed.accelerator import allow_fp16_on_cpu, current_device
from ds_attn._deepspeed.grid import Mpu, make_mpu, mesh_of
from ds_attn._deepspeed.initialize import check_supported, initialize_with
from ds_attn._deepspeed.keys import judge_keys
from ds_attn._deepspeed.optimizers import optimizer_type
from ds_attn._deepspeed.parameters import full_shape
from ds_attn._deepspeed.public import PipelineModule
from ds_attn.cluster.agreement import check_same_config
from ds_attn.cluster.joining import init_distributed
from ds_attn.config.auto_values import resolve_auto
from ds_attn.config.deepspeed_json import (
    ConfigSource,
    DeepSpeedJson,
    load_config,
    precision_of,
    zero_stage_of,
)
from ds_attn.config.paths import value_at
from ds_attn.config.section import Section, parse_section
from ds_attn.parallel.collectives import gather_objects, size_of
from ds_attn.parallel.mesh import Mesh
from ds_attn.pipeline.adoption import adopt_module
from ds_attn.pipeline.engine import PipelineEngine
from ds_attn.runtime.engine import Engine
from ds_attn.runtime.layers import (
    check_section_has_readers,
    check_something_is_split,
    configure_layers,
    number_layers,
    our_parameters,
    share_between_model_ranks,
)
from ds_attn.startup.transformers_models import configure_transformers_models

logger = logging.getLogger("ds_attn")

_DEFAULT_BUCKET = 500_000_000  # elements; DeepSpeed allocates a whole bucket, however small the model


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Mpu | None = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize`, with an engine whose updates are those of one plain process in every mode.

    Returns `(engine, optimizer, training_dataloader, lr_scheduler)`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    settings = load_config(_one_config(args, config, config_params))
    section = parse_section(settings.get("ds_attn", {}))
    check_supported(model)
    init_distributed(distributed_port, required=dist_init_required)
    check_same_config(settings)
    _complete(settings, model, optimizer, lr_scheduler)

    judge_keys(settings, has_stages=isinstance(model, PipelineModule))
    engine_class: type[Engine] = Engine
    if isinstance(model, PipelineModule):
        engine_class = PipelineEngine
        mesh, whole = adopt_module(model, settings, section)
    else:
        mpu, mesh, whole = _place_on_ranks(model, mpu, section)
    share_between_model_ranks(whole, mesh, current_device())
    model_parameters = _configure(model, section, mesh, optimizer, model_parameters)
    _fit_to_ranks(settings, model, mesh)

    engine, *rest = initialize_with(
        functools.partial(engine_class, mesh=mesh, section=section),
        model,
        args=_without_config(args),
        optimizer=optimizer,
        model_parameters=model_parameters,
        training_data=training_data,
        lr_scheduler=lr_scheduler,
        mpu=mpu,
        collate_fn=collate_fn,
        config=settings,
        mesh_param=mesh_param,
    )
    if mesh.sequence is not None:
        engine.count_samples_by_replica()
    return engine, *rest


def _one_config(args: Any, *given: ConfigSource | None) -> ConfigSource:
    in_args = (getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config"))
    sources = [source for source in (*given, *in_args) if source is not None]
    if len(sources) != 1:
        raise ValueError(
            f"initialize needs one config, as `config` or as `args.deepspeed_config`, but got {len(sources)}"
        )
    return sources[0]


def _without_config(args: Any) -> Any:
    """What DeepSpeed needs of `args`. It would refuse a config there beside the one that we pass."""
    if args is None:
        return None
    if hasattr(args, "local_rank"):  # the engine reads it from the environment, as under mpirun it must
        args.local_rank = int(os.environ["LOCAL_RANK"])
    kept = {name: getattr(args, name) for name in ("local_rank", "device_rank") if hasattr(args, name)}
    return argparse.Namespace(**kept)


def _complete(settings: DeepSpeedJson, model: nn.Module, optimizer: Any, lr_scheduler: Any) -> None:
    """Fill the "auto" values, and choose defaults under which DeepSpeed compiles nothing."""
    known: dict[str, Any] = {"hidden_size": getattr(getattr(model, "config", None), "hidden_size", None)}
    for name, replacement in (("optimizer", optimizer), ("scheduler", lr_scheduler)):
        if replacement is not None:  # DeepSpeed uses the argument, and never reads the section's values
            settings.get(name, {}).pop("params", None)
    if isinstance(optimizer, torch.optim.Optimizer):
        known["scheduler.params.warmup_max_lr"] = optimizer.defaults.get("lr", "auto")
    known |= _precision_of_model(settings, model)
    resolve_auto(settings, known)
    if optimizer is None and settings.get("optimizer"):
        settings["optimizer"]["type"] = optimizer_type(settings["optimizer"]["type"])
    accumulation = str(value_at(settings, "data_types.grad_accum_dtype"))
    if "32" in accumulation and precision_of(settings) != "float32" and zero_stage_of(settings) == 0:
        raise ValueError(
            '"data_types.grad_accum_dtype" in fp32 needs "zero_optimization": {"stage": 1} or above'
        )
    settings.setdefault("zero_force_ds_cpu_optimizer", False)
    if isinstance(model, PipelineModule) and settings.get("wall_clock_breakdown"):
        settings.setdefault("steps_per_print", 1)  # its engine divides by this
    if "steps_per_print" not in settings:  # nobody reads the timer that waits for the GPU on each micro-batch
        settings.setdefault("timers", {"throughput": {"synchronized": False}})
    if precision_of(settings) == "float16":
        allow_fp16_on_cpu()


def _precision_of_model(settings: DeepSpeedJson, model: nn.Module) -> dict[str, bool]:
    dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}
    enabled = {name: settings.get(name, {}).get("enabled") for name in dtypes}
    if "auto" not in enabled.values():
        return {}
    own = {parameter.dtype for parameter in model.parameters()}
    everyone = gather_objects(own, dist.group.WORLD)  # a stage may have no parameters
    present = set() if True in enabled.values() else set().union(*everyone)
    known = {f"{name}.enabled": dtypes[name] in present for name, value in enabled.items() if value == "auto"}
    if present and not any(known.values()) and dist.get_rank() == 0:
        logger.warning('%s: "auto" follows the dtype of the model\'s weights, so it is off', ", ".join(known))
    return known


def _place_on_ranks(
    model: nn.Module, mpu: Mpu | None, section: Section
) -> tuple[Mpu | None, Mesh, list[nn.Parameter]]:
    """The mpu and the mesh of a model without stages, and the parameters that must start out the same."""
    whole = our_parameters(model)
    if mpu is None and section.tensor_parallel_size > 1:
        mpu = make_mpu(section.tensor_parallel_size)
        whole = list(model.parameters())
    mesh = mesh_of(mpu, section.sequence_parallel_size, section.context_parallel_size)
    if section.tensor_parallel_size not in (1, size_of(mesh.tensor)):
        raise ValueError(
            f'"ds_attn.tensor_parallel_size" is {section.tensor_parallel_size}, but the mpu has '
            f"{size_of(mesh.tensor)} model ranks"
        )
    return mpu, mesh, whole


def _configure(model: nn.Module, section: Section, mesh: Mesh, optimizer: Any, chosen: Any) -> Any:
    """Configure the layers. Returns the parameters to optimize, with any that the section has added."""
    if chosen is not None:
        chosen = [
            {**item, "params": _listed(item["params"])} if isinstance(item, dict) else item for item in chosen
        ]
    before = set(model.parameters())
    number_layers(model, section, mesh)
    configure_layers(model, section, mesh)
    configure_transformers_models(model, section, mesh)
    check_section_has_readers(model, section)
    check_something_is_split(model, section)
    added = [parameter for parameter in model.parameters() if parameter not in before]
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer.param_groups[0]["params"] += added
    elif chosen is not None:
        (chosen[0]["params"] if chosen and isinstance(chosen[0], dict) else chosen).extend(added)
    return chosen


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _fit_to_ranks(settings: DeepSpeedJson, model: nn.Module, mesh: Mesh) -> None:
    if "train_batch_size" in settings:
        settings["train_batch_size"] *= size_of(mesh.sequence)
    zero = settings.get("zero_optimization")
    if isinstance(zero, dict) and zero_stage_of(settings) > 0:
        elements = sum(full_shape(parameter).numel() for parameter in model.parameters())
        zero.setdefault("reduce_bucket_size", min(max(elements, 1024), _DEFAULT_BUCKET))
