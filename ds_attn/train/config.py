"""The DeepSpeed config of a run. A flag beats the file, and the trainer fills what is "auto" or missing."""

import math
from argparse import Namespace
from importlib import resources
from typing import Any

from ds_attn.checkpoints.folder import Position
from ds_attn.config.auto_values import fill_auto
from ds_attn.config.deepspeed_json import DeepSpeedJson, load_config
from ds_attn.config.section import parse_section
from ds_attn.errors import UsageError, as_usage_errors

DEFAULT_CONFIG = str(resources.files("ds_attn") / "configs/auto.json")
_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_BUILTIN_DATA_STEPS = 120


def deepspeed_config(args: Namespace) -> DeepSpeedJson:
    with as_usage_errors():
        config = load_config(args.deepspeed_config or DEFAULT_CONFIG)
        parse_section(config.get("ds_attn"))
    if ((config.get("checkpoint") or {}).get("writer") or {}).get("decoupled"):
        raise UsageError(
            'config: "checkpoint.writer.decoupled" is for DeepSpeed\'s files. The trainer writes its own '
            "in the background: remove the key"
        )
    return config


def choose_ranks(config: DeepSpeedJson, args: Namespace, gpus: int) -> int:
    """As many ranks as the config needs; if it leaves that open, as many as fit the GPUs."""
    stages = args.stages or config.get("pipeline", {}).get("stages", 1)
    if stages == "auto":
        # A new decoder is there to show a pipeline, even on one GPU or none.
        stages = 1 if args.model and gpus == 1 else 2 if gpus < 2 else _auto_stages(config, gpus)
    per_replica = stages * _ranks_per_stage(config)
    sizes = _given_batch_sizes(config, args)
    if len(sizes) == 3:
        return per_replica * max(sizes[_TOTAL] // (sizes[_MICRO] * sizes[_ACCUMULATION]), 1)
    return per_replica * max(gpus // per_replica, 1)


def settle_batch(config: DeepSpeedJson, args: Namespace, ranks: int, saved_rows: int | None = None) -> None:
    """Fixes the number of stages and all three batch sizes. Open ones keep a resumed step's `saved_rows`."""
    pipeline = config.setdefault("pipeline", {})
    stages = args.stages or pipeline.get("stages", 1)
    pipeline["stages"] = stages = _auto_stages(config, ranks) if stages == "auto" else stages
    per_replica = stages * _ranks_per_stage(config)
    if per_replica == 0 or ranks % per_replica:
        raise UsageError(
            f'The job has {ranks} ranks, and needs a multiple of {per_replica}: "pipeline.stages" ({stages}) '
            f"times the tensor, sequence and context sizes. Start that many, or use `ds-attn train`"
        )
    replicas = ranks // per_replica

    sizes = _given_batch_sizes(config, args)
    micro, accumulation = sizes.get(_MICRO), sizes.get(_ACCUMULATION)
    usual_micro, usual_accumulation = (1, 8) if args.model else (4, 4)
    if _TOTAL in sizes:
        accumulation = accumulation or (max(sizes[_TOTAL] // (micro * replicas), 1) if micro else 1)
        micro = micro or max(sizes[_TOTAL] // (accumulation * replicas), 1)
    elif not accumulation and isinstance(config.get(_MICRO), int) and _ACCUMULATION not in config:
        accumulation = 1  # as in DeepSpeed
    elif not accumulation and saved_rows:
        share = max(round(saved_rows / replicas), 1)
        micro = micro or math.gcd(usual_micro, share)
        accumulation = max(round(share / micro), 1)
    micro, accumulation = micro or usual_micro, accumulation or usual_accumulation
    total = micro * accumulation * replicas
    if sizes.get(_TOTAL, total) != total:
        raise UsageError(
            f'"{_TOTAL}" is {sizes[_TOTAL]}, but {micro} rows x {accumulation} accumulation steps x '
            f"{replicas} replicas make {total}"
        )
    config.update({_TOTAL: total, _MICRO: micro, _ACCUMULATION: accumulation})


def count_steps(config: DeepSpeedJson, args: Namespace, rows_per_epoch: int, start: Position) -> int:
    """The step at which the run ends."""
    if args.steps or not (args.data or args.epochs):
        return args.steps or _BUILTIN_DATA_STEPS
    rows_left = (args.epochs or 1) * rows_per_epoch - start.rows
    return start.step + max(math.ceil(rows_left / config[_TOTAL]), 0)


def settle_optimizer(config: DeepSpeedJson, args: Namespace, hidden_size: int, steps: int) -> None:
    optimizer = config.setdefault("optimizer", {"type": "AdamW"}).setdefault("params", {})
    schedule = config.get("scheduler", {}).get("params", {})
    if args.learning_rate and "warmup_max_lr" in schedule:
        schedule["warmup_max_lr"] = args.learning_rate
    usual = 2e-4 if args.lora_rank or args.adapter else 2e-5 if args.model else 3e-3
    usual /= 20 if args.objective == "dpo" else 1
    rates = (args.learning_rate, optimizer.get("lr"), schedule.get("warmup_max_lr"), usual)
    optimizer["lr"] = rate = next(rate for rate in rates if rate not in (None, "auto"))
    known = {
        "hidden_size": hidden_size,
        "scheduler.params.warmup_min_lr": rate / 10,  # at 0 the first two steps would learn nothing
        "scheduler.params.warmup_max_lr": rate,
        "scheduler.params.warmup_num_steps": max(steps // 20, 1),
        "scheduler.params.total_num_steps": steps,
    }
    fill_auto(config, known)
    config.setdefault("steps_per_print", 10**9)  # the progress bar says the same


def allows_trees(config: DeepSpeedJson) -> bool:
    """Unless the file turns branches off, or has a sparse pattern, which cannot follow them."""
    section = parse_section(config.get("ds_attn"))
    return not any(
        settings.sparsity or ("branches" in settings.model_fields_set and not settings.branches)
        for settings in (section, *section.layers)
    )


def turn_on_branches(config: DeepSpeedJson) -> None:
    config["ds_attn"] = (config.get("ds_attn") or {}) | {"branches": True}


def _ranks_per_stage(config: DeepSpeedJson) -> int:
    section = parse_section(config.get("ds_attn"))
    return section.tensor_parallel_size * section.row_ranks


def _auto_stages(config: DeepSpeedJson, ranks: int) -> int:
    divides = ranks % (2 * _ranks_per_stage(config)) == 0
    return 2 if divides and parse_section(config.get("ds_attn")).row_ranks == 1 else 1


def _given_batch_sizes(config: DeepSpeedJson, args: Namespace) -> dict[str, Any]:
    sizes = {key: config[key] for key in (_TOTAL, _MICRO, _ACCUMULATION) if config.get(key, "auto") != "auto"}
    for key, value in sizes.items():
        if type(value) is not int or value < 1:
            raise UsageError(f'config: "{key}" must be a whole number above 0, not {value!r}')
    for key, flag in ((_MICRO, args.micro_batch_size), (_ACCUMULATION, args.accumulation_steps)):
        if flag:
            sizes[key] = flag
    if _MICRO in sizes and _ACCUMULATION in sizes and (args.micro_batch_size or args.accumulation_steps):
        sizes.pop(_TOTAL, None)
    return sizes
