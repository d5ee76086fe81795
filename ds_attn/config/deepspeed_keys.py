"""The keys of DeepSpeed's config that it reads without checking them. Its other keys pass as they are."""

import difflib
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from ds_attn.config.section import Section

Whole = Annotated[int, Field(strict=True, ge=0, description="a whole number, 0 or more")]
Amount = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False, description="a number, 0 or more")]
Switch = Annotated[StrictBool, Field(description="true or false")]
Name = Annotated[str, Field(strict=True, min_length=1, description="a name")]


class _Keys(BaseModel):
    """The defaults only make the keys optional: DeepSpeed gets the config as it was written."""

    @model_validator(mode="before")
    @classmethod
    def _leave_out_auto(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        plain = {
            key: value.item() if isinstance(value, np.generic) else value for key, value in values.items()
        }
        values_only = {key for key, field in cls.model_fields.items() if field.description}
        return {key: value for key, value in plain.items() if key not in values_only or str(value) != "auto"}


class _Pipeline(_Keys):
    model_config = ConfigDict(extra="forbid")

    stages: Whole = 1
    partition: Name = "best"
    seed_layers: Switch = False
    activation_checkpoint_interval: Whole = 0
    use_reentrant: Switch | None = Field(default=None, description="true or false")
    pipe_partitioned: Switch = True
    grad_partitioned: Switch = True


class _Checkpointing(_Keys):
    model_config = ConfigDict(extra="forbid")

    partition_activations: Switch = False
    cpu_checkpointing: Switch = False
    contiguous_memory_optimization: Switch = False
    number_checkpoints: Whole | None = Field(default=None, description="a whole number, 0 or more")
    synchronize_checkpoint_boundary: Switch = False
    profile: Switch = False


class _OptimizerParams(_Keys):
    lr: Amount = 0
    eps: Amount = 0
    weight_decay: Amount = 0


class _Optimizer(_Keys):
    type: Name = ""
    params: _OptimizerParams | None = None


class _Precision(_Keys):
    enabled: Switch = False


class _Zero(_Keys):
    stage: Whole = 0

    @model_validator(mode="before")
    @classmethod
    def _allow_old_form(cls, values: Any) -> Any:
        return {} if isinstance(values, int) else values  # "zero_optimization": true


class _TopLevel(_Keys):
    train_batch_size: Whole = 1
    train_micro_batch_size_per_gpu: Whole = 1
    gradient_accumulation_steps: Whole = 1
    gradient_clipping: Amount = 1
    optimizer: _Optimizer = _Optimizer()
    scheduler: _Keys = _Keys()
    bf16: _Precision = _Precision()
    fp16: _Precision = _Precision()
    zero_optimization: _Zero = _Zero()
    pipeline: _Pipeline = _Pipeline()
    activation_checkpointing: _Checkpointing = _Checkpointing()


# Any top-level key is allowed, so a slip in one of these would drop the setting without a word.
_EASILY_MISSPELT = ["ds_attn", *(key for key in _TopLevel.model_fields if not key.startswith("train_"))]


def check_keys(config: Mapping[str, Any]) -> None:
    for key in config:
        near = difflib.get_close_matches(str(key).strip().lower(), _EASILY_MISSPELT, n=1, cutoff=0.85)
        advice = 'It belongs under "ds_attn".' if key in Section.model_fields else None
        if near and key != near[0]:
            advice = advice or f'Did you mean "{near[0]}"?'
            raise ValueError(f'config: DeepSpeed would ignore the key "{key}". {advice}')
        if advice:  # no error, since a program may keep a value of its own under that name
            warnings.warn(f'config: the key "{key}" does nothing here. {advice}', stacklevel=1)
    try:
        _TopLevel.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"config: {_explain([str(key) for key in first['loc']], first['input'])}") from None
    if config.get("optimizer") and "type" not in config["optimizer"]:
        raise ValueError('config: "optimizer.type" is missing, so DeepSpeed would build no optimizer')


def _explain(path: list[str], value: Any) -> str:
    *sections, key = path
    owner: Any = _TopLevel
    for section in sections:
        annotation = owner.model_fields[section].annotation
        owner = (*get_args(annotation), annotation)[0]  # without its `| None`
    if key in owner.model_fields:
        return (
            f'"{".".join(path)}" must be {owner.model_fields[key].description or "an object"}, not {value!r}'
        )
    closed = {"pipeline": _Pipeline.model_fields, "activation_checkpointing": _Checkpointing.model_fields}
    closed["ds_attn"] = Section.model_fields
    homes = [f'It belongs under "{section}".' for section, keys in closed.items() if key in keys]
    near = [
        f'Did you mean "{match}"?' for match in difflib.get_close_matches(key.lower(), owner.model_fields)
    ]
    advice = [*homes, *near, f"The keys are {', '.join(owner.model_fields)}."][0]
    return f'"{".".join(path)}" is unknown, and DeepSpeed would ignore it. {advice}'
