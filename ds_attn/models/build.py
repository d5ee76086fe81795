"""Build a decoder as a PipelineModule, one layer at a time, from files or at random."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ds_attn._deepspeed.accelerator import current_device
from ds_attn.cluster.joining import init_distributed
from ds_attn.cluster.waiting import on_every_rank
from ds_attn.config.auto_values import fill_precision
from ds_attn.config.deepspeed_json import ConfigSource, load_config, precision_of
from ds_attn.config.section import parse_section
from ds_attn.losses.causal_lm import causal_lm_loss
from ds_attn.models import files
from ds_attn.models.architecture import read_architecture
from ds_attn.models.decoder import Decoder
from ds_attn.models.interface import Changes
from ds_attn.models.lora import Adapter, Lora, read_adapter
from ds_attn.models.pretrained import Pretrained
from ds_attn.pipeline.module import PipelineModule


def from_pretrained(
    name_or_folder: files.Folder,
    num_stages: int | None = None,
    config: ConfigSource | None = None,
    *,
    loss_fn: Callable[..., Any] | None = causal_lm_loss,
    lora: Lora | None = None,
    adapter: files.Folder | None = None,
    vocab_size: int | None = None,
    frozen_tokens: int | None = None,
    used_tokens: int | None = None,
    seed: int = 0,
    ignore_fields: Collection[str] = (),
    allow_pickle: bool = False,
) -> PipelineModule:
    """A Transformers decoder as a PipelineModule. Every rank calls it.

    Args:
        name_or_folder: A folder, or a model's name on the Hugging Face Hub.
        num_stages: By default the config's `pipeline.stages`.
        config: The DeepSpeed config, or its path. It sets the dtype, the parallelism and ZeRO-3's sharding.
        loss_fn: Gets the logits and the labels. The default takes labels that are already shifted.
        lora: Freeze the model and train adapters.
        adapter: In place of `lora`, a folder with an adapter of this model, which is trained further.
        vocab_size: Grow the vocabulary to this size. New rows start as the mean of the old.
        frozen_tokens: The embedding's and head's rows below this number never move, and the others train.
            With `lora` and a grown vocabulary it defaults to the old size.
        used_tokens: The tokenizer's size. With `frozen_tokens`, the spare rows from here on never move.
        seed: For the adapters' initial values.
        ignore_fields: Fields of config.json to ignore, where they would otherwise be refused.
        allow_pickle: Read pytorch_model.bin if there are no safetensors.
    """
    architecture = read_architecture(files.read_model_config(name_or_folder), ignore_fields)
    if lora is not None and adapter is not None:
        raise ValueError("Give either lora or adapter: an adapter brings its own rank, alpha and targets")
    init_distributed()

    def download() -> tuple[Path, Adapter | None, Path | None]:
        folder = files.locate_model(name_or_folder, allow_pickle)
        code = files.locate(name_or_folder, ["*.py"]) if "auto_map" in architecture.config else None
        return folder, None if adapter is None else read_adapter(adapter), code

    folder, trained, code = on_every_rank(download, "downloading the model")
    changes = _changes(architecture.vocab_size if vocab_size is None else vocab_size, lora, trained, config)
    pretrained = Pretrained(architecture, changes, folder, allow_pickle)
    decoder = Decoder(
        pretrained.architecture,
        pretrained.changes,
        *_trained_tokens(pretrained, frozen_tokens, used_tokens),
        source=str(folder.resolve() if Path(name_or_folder).is_dir() else name_or_folder),
        pretrained=pretrained.stored if pretrained.architecture.storage.untrained_names else None,
        code=code,
        generation_config=pretrained.generation_config,
    )

    try:
        return _build(decoder, num_stages, config, loss_fn, seed, pretrained)
    finally:
        if decoder.pretrained is None:
            pretrained.stored.close()


def _trained_tokens(
    pretrained: Pretrained, frozen: int | None, used: int | None
) -> tuple[range | None, bool]:
    """The vocabulary's rows that train, and whether an adapter holds only those."""
    changes, old_size = pretrained.changes, pretrained.old_size
    size, adapter = changes.vocab_size, changes.adapter
    if adapter is not None and (rows := adapter.trained_rows()):
        if rows != list(range(rows[0], rows[-1] + 1)):
            raise ValueError(
                f"{adapter.stored.folder} can be merged, but trained further only if its "
                "trainable_token_indices are consecutive"
            )
        frozen, used = min(rows[0], size if frozen is None else frozen), max(rows[-1] + 1, used or 0)
    elif adapter is not None and pretrained.adapter_size:
        used = None  # it holds all rows, and so must the next one
        if frozen is None and not adapter.config.get("modules_to_save"):
            frozen = old_size
    elif changes.lora is not None and frozen is None and size > old_size:
        frozen = old_size
    if frozen is None:
        return None, False
    if not 0 <= frozen <= size:
        raise ValueError(f"frozen_tokens must be from 0 to {size}, not {frozen}")
    if used is not None and not frozen <= used <= size:
        raise ValueError(f"used_tokens must be from frozen_tokens ({frozen}) to {size}, not {used}")
    # Rows alone load into a base whether or not it has been resized to the tokenizer.
    has_rows = used is not None and frozen < used <= old_size == size
    return range(frozen, size if used is None else used), has_rows


def from_config(
    model_config: Any,
    num_stages: int | None = None,
    config: ConfigSource | None = None,
    *,
    loss_fn: Callable[..., Any] | None = causal_lm_loss,
    lora: Lora | None = None,
    seed: int = 0,
    ignore_fields: Collection[str] = (),
) -> PipelineModule:
    """As `from_pretrained`, with random weights that are drawn on the device and depend on no topology.

    `model_config` is a Transformers config, or the contents of a config.json.
    """
    if hasattr(model_config, "to_diff_dict"):
        model_config = model_config.to_diff_dict()
    if not isinstance(model_config, Mapping):
        raise TypeError(f"model_config must be a Transformers config or a dict, not {model_config!r}")
    architecture = read_architecture(model_config, ignore_fields)
    changes = _changes(architecture.vocab_size, lora, None, config)
    decoder = Decoder(architecture.changed(changes), changes)
    return _build(decoder, num_stages, config, loss_fn, seed)


def _changes(
    vocab_size: int, lora: Lora | None, adapter: Adapter | None, config: ConfigSource | None
) -> Changes:
    settings = load_config(config or {})
    if has_gpu := torch.cuda.is_available():
        init_distributed()  # which chooses the card to ask
    fill_precision(settings, has_bf16=has_gpu and torch.cuda.is_bf16_supported())
    section, dtype = parse_section(settings.get("ds_attn")), getattr(torch, precision_of(settings))
    return Changes(vocab_size, adapter.lora if adapter else lora, adapter, section=section, dtype=dtype)


def _build(
    decoder: Decoder,
    num_stages: int | None,
    config: ConfigSource | None,
    loss_fn: Callable[..., Any] | None,
    seed: int,
    pretrained: Pretrained | None = None,
) -> PipelineModule:
    """What `pretrained` lacks is drawn at random."""
    architecture = decoder.architecture

    @torch.no_grad()
    def prepare(index: int, layer: nn.Module) -> None:
        architecture.materialize(layer, current_device())
        new = [slot for slot in decoder.adopt(index, layer) if not (pretrained and pretrained.fill(slot))]
        architecture.draw(layer, [slot for slot in new if not slot.is_adapter], seed)
        for slot in (slot for slot in new if slot.is_adapter):  # as peft starts them
            bound = slot.tensor.shape[1] ** -0.5 if ".lora_A." in slot.names[0] else 0
            slot.tensor.uniform_(-bound, bound, generator=slot.generator(seed))

    specs, costs = architecture.specs(), architecture.costs(decoder.changes.section.tensor_parallel_size)
    module = PipelineModule(
        specs, config=config, num_stages=num_stages, loss_fn=loss_fn, costs=costs, prepare=prepare
    )
    module.ds_attn_decoder, decoder.mesh = decoder, module.mesh
    decoder.freeze_other_tokens()
    return module
