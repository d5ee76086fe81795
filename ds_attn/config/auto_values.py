"""The "auto" values of configs that were written for Transformers' Trainer."""

from collections.abc import Iterator, Mapping
from typing import Any

from ds_attn.config.paths import leaves, value_at

_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_PEAK_RATES = ("optimizer.params.lr", "scheduler.params.warmup_max_lr")  # either fills the other
# DeepSpeed and Transformers agree on these.
_DEFAULTS: dict[str, Any] = {
    "gradient_clipping": 1.0,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0.0,
}
# "auto" stands for a missing value at the top level and in these sections. Elsewhere it is a value itself.
_SECTIONS = (
    "optimizer",
    "scheduler",
    "fp16",
    "bf16",
    "bfloat16",
    "zero_optimization",
    "pipeline",
    "activation_checkpointing",
)
# It is a value under these keys too.
_EXCEPTIONS = ("pipeline.stages", "pipeline.partition", "zero_optimization.zenflow.")


def fill_auto(config: dict[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Fill, in place, each "auto" whose dotted path is in `known`, and return `config`.

    `known["hidden_size"]` fills ZeRO's bucket sizes as Transformers does.
    """
    values = dict(known)
    if hidden := values.get("hidden_size"):
        values.setdefault("zero_optimization.reduce_bucket_size", hidden * hidden)
        values.setdefault("zero_optimization.stage3_prefetch_bucket_size", int(0.9 * hidden * hidden))
        values.setdefault("zero_optimization.stage3_param_persistence_threshold", 10 * hidden)
    for path, section, key in _autos(config):
        if path in values:
            section[key] = values[path]
    return config


def fill_precision(config: dict[str, Any], *, has_bf16: bool) -> None:
    """For a model that is yet to be built, "auto" means bf16 where the device has it, and never fp16."""
    bf16 = has_bf16 and config.get("fp16", {}).get("enabled") is not True
    fill_auto(config, {"bf16.enabled": bf16, "bfloat16.enabled": bf16, "fp16.enabled": False})


def resolve_auto(config: dict[str, Any], known: Mapping[str, Any]) -> None:
    """Fill every "auto" from `known`, from other keys or from a default, or raise and name what is left."""
    rates = [value_at(config, path) for path in _PEAK_RATES]
    implied = {path: rate for rate in rates if rate not in (None, "auto") for path in _PEAK_RATES}
    fill_auto(config, {**_DEFAULTS, **implied, **known})
    batch_is_known = any(config.get(key, "auto") != "auto" for key in _BATCH_KEYS[:2])
    unknown = []
    for path, section, key in _autos(config):
        # Without the key, DeepSpeed derives a batch size, and has a default for a tuning value.
        is_tuning = path.startswith(("zero_optimization.", "fp16.", "steps_per_print"))
        if (path in _BATCH_KEYS and batch_is_known) or (is_tuning and key not in ("stage", "device")):
            del section[key]
        else:
            unknown.append(f'"{path}"')
    if unknown:
        raise ValueError(
            f'config: {", ".join(unknown)}: "auto" is filled in by Transformers\' Trainer, and here there is '
            "nothing to take the value from. Write it in the config."
        )


def _autos(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    for path, section, key in leaves(config):
        is_auto = str(section[key]) == "auto" and not path.startswith(_EXCEPTIONS)
        if is_auto and (section is config or path.partition(".")[0] in _SECTIONS):
            yield path, section, key
