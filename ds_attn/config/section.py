"""The "ds_attn" section of a DeepSpeed JSON file."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, StrictBool, StrictInt

from ds_attn.config.settings import Count, Settings, checked
from ds_attn.ops.sparsity_section import layout_from_section


class Section(Settings):
    """Settings for every attention layer, exceptions for some, and how layers are spread over ranks."""

    layers: tuple[Settings, ...] = Field(
        default=(),
        description="A list of objects with the keys above, which repeats over the attention layers of the "
        'whole model: [{"window": 512}, {}] makes layers 0, 2, 4... local.',
    )
    tensor_parallel_size: Count = Field(
        default=1, description="A positive integer: the ranks that share each attention and MLP layer."
    )
    sequence_parallel_size: Count = Field(
        default=1, description="A positive integer: the ranks that share each sequence (Ulysses)."
    )
    schedule: Literal["1f1b", "interleaved", "zero_bubble", "zbv", "auto"] = Field(
        default="1f1b",
        description='"1f1b", "interleaved", "zero_bubble" or "zbv": the order of a pipeline\'s passes. '
        '"auto" has the trainer choose, and is "1f1b" elsewhere.',
    )
    chunks_per_rank: Count | None = Field(
        default=None,
        description='A positive integer: a stage\'s runs of layers. null is 2 for "interleaved" and "zbv".',
    )
    context_parallel_size: Count = Field(
        default=1,
        description="A positive integer: the ranks that share each row's queries, for any number of heads.",
    )
    boundaries: tuple[StrictInt, ...] | None = Field(
        default=None,
        description="A list of each chunk's first layer, then the number of layers. null balances them.",
    )
    keep_attention: StrictBool = Field(
        default=False,
        description="true makes checkpointing keep attention's output, so recomputation skips its kernel.",
    )
    tile_tokens: Count | None = Field(
        default=None,
        description="A positive integer: an MLP takes that many tokens at a time, and keeps only its input.",
    )
    cuda_graphs: StrictBool = Field(
        default=True,
        description="false keeps a pipeline from running our layers as CUDA graphs, which hold their memory.",
    )
    checkpoint_format: Literal["deepspeed", "portable"] = Field(
        default="deepspeed",
        description='What save_checkpoint writes: "deepspeed", or "portable", which resumes on any topology.',
    )

    @property
    def row_ranks(self) -> int:
        """How many ranks split each row's tokens."""
        return self.sequence_parallel_size * self.context_parallel_size

    def settings_of_layer(self, index: int) -> Settings:
        shared = Settings(**{name: getattr(self, name) for name in Settings.model_fields})
        return shared.overridden_by(self.layers[index % len(self.layers)]) if self.layers else shared


def parse_section(values: Any) -> Section:
    """Check the section's value. A ValueError names the bad key and the nearest valid one."""
    values = dict(_object({} if values is None else values, "ds_attn"))
    if isinstance(values.get("layers"), list | tuple):
        values["layers"] = [
            _checked(Settings, entry, f"ds_attn.layers[{index}]")
            for index, entry in enumerate(values["layers"])
        ]
    return _checked(Section, values, "ds_attn")


def _checked(model: type[Settings], values: Any, path: str) -> Any:
    settings = checked(model, _object(values, path), f"{path}.")
    try:
        if settings.sparsity is not None:
            layout_from_section(settings.sparsity, num_heads=1)
    except (TypeError, ValueError) as error:
        raise ValueError(f'"{path}.sparsity": {error}') from None
    return settings


def _object(values: Any, path: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise ValueError(f'"{path}" must be a JSON object, not {values!r}.')
    return values
