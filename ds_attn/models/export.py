"""Folders that Transformers and peft load, made from a model's tensors without any ranks."""

import functools
import itertools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ds_attn.checkpoints.values import dtype_name, dtype_of
from ds_attn.models import files
from ds_attn.models.architecture import read_architecture
from ds_attn.models.decoder import Decoder, decoder_of
from ds_attn.models.files import NamedTensors, Readers
from ds_attn.models.interface import Architecture, Changes
from ds_attn.models.lora import Lora, adapter_tensors, read_adapter
from ds_attn.models.own.options import unknown_fields
from ds_attn.models.pretrained import Pretrained
from ds_attn.models.shards import write_tensors
from ds_attn.models.slots import is_adapter
from ds_attn.models.storage import Storage

DESCRIPTION = "ds_attn_model.json"


def model_tensors(storage: Storage, readers: Readers, lora: Lora | None, dtype: torch.dtype) -> NamedTensors:
    """The tensors of a model's files, with the adapters among `readers` added in."""
    adapters = {name: read() for name, read in readers.items() if is_adapter(name)}

    def merged(name: str) -> Tensor:
        return storage.merged(name, readers[name](), adapters, lora.scale) if lora else readers[name]()

    yield from storage.to_files(
        {name: functools.partial(merged, name) for name in readers if name not in adapters}, dtype
    )


def export_dtype(
    own: torch.dtype, headers: Mapping[str, Tensor] | None, holds_all: Callable[[torch.dtype], bool]
) -> torch.dtype:
    """That of the pretrained files if it loses nothing, and else the one that the model trains in."""
    source = own if headers is None else files.main_dtype(headers)
    return source if torch.promote_types(source, own) == source or holds_all(source) else own


def holds(dtype: torch.dtype, readers: Readers) -> bool:
    """Whether `dtype` has every value of these tensors."""
    values = (read() for read in readers.values())
    return all(
        torch.equal(value.to(dtype).to(value.dtype), value) for value in values if value.is_floating_point()
    )


def write_configs_of(decoder: Decoder, folder: Path, dtype: torch.dtype, as_adapter: bool) -> None:
    if as_adapter:
        files.write_json(folder / files.ADAPTER_CONFIG, decoder.adapter_config())
        files.write_generation_config(folder, decoder.generation_config)
    else:
        files.write_configs(
            folder, decoder.architecture.config, decoder.generation_config, dtype, decoder.code
        )


def save_description(engine: nn.Module, folder: Path) -> None:
    """Write all that `export_tensors` needs but the weights. One rank calls it."""
    decoder = decoder_of(engine)
    folder.mkdir(parents=True, exist_ok=True)
    write_configs_of(decoder, folder, decoder.changes.dtype, as_adapter=decoder.lora is not None)
    headers = decoder.changes.headers or {}
    description = {
        "source": decoder.source,
        "dtype": dtype_name(decoder.changes.dtype),
        "source_tensors": {name: [dtype_name(t.dtype), *t.shape] for name, t in headers.items()},
    }
    files.write_json(folder / DESCRIPTION, description)


def export_tensors(description_folder: Path, readers: Readers, folder: Path) -> None:
    """Write what `save_pretrained` would have, from whole tensors by their slots' names."""
    description = files.read_json(description_folder / DESCRIPTION)
    headers = {
        name: torch.empty(shape, dtype=dtype_of(dtype), device="meta")
        for name, (dtype, *shape) in description["source_tensors"].items()
    } or None
    dtype = export_dtype(dtype_of(description["dtype"]), headers, lambda narrow: holds(narrow, readers))
    generation_config = files.read_generation_config(description_folder)
    if (adapter_config := description_folder / files.ADAPTER_CONFIG).is_file():
        write_tensors(
            folder, files.ADAPTER_WEIGHTS, adapter_tensors(files.read_json(adapter_config), readers, dtype)
        )
        shutil.copyfile(adapter_config, folder / files.ADAPTER_CONFIG)
        files.write_generation_config(folder, generation_config)
        return
    config = files.read_json(description_folder / "config.json")
    architecture = _as_it_is(config)
    storage, source = architecture.changed(Changes(architecture.vocab_size, headers=headers)).storage, None
    if storage.untrained_names:
        source = files.StoredTensors(files.locate_model(description["source"]))
    all_tensors = itertools.chain(storage.to_files(readers, dtype), storage.untrained(source, dtype))
    write_tensors(folder, files.MODEL_WEIGHTS, all_tensors)
    files.write_configs(folder, config, generation_config, dtype, code=description_folder)


def merge_adapter(adapter_folder: files.Folder, folder: files.Folder, *, allow_pickle: bool = False) -> None:
    """Write the adapter's base model with the adapter added in. It needs no GPU and no ranks."""
    adapter = read_adapter(adapter_folder)
    if not adapter.base:
        raise ValueError(f"{adapter.stored.folder / files.ADAPTER_CONFIG} names no base model")
    architecture = _as_it_is(files.read_model_config(adapter.base))
    changes = Changes(architecture.vocab_size, adapter.lora, adapter)
    base = Pretrained(architecture, changes, files.locate_model(adapter.base, allow_pickle), allow_pickle)
    if base.adapter_size and base.adapter_size < base.old_size:
        raise ValueError(f"{adapter_folder} has {base.adapter_size} tokens, and its base {base.old_size}")
    storage, dtype = base.architecture.storage, files.main_dtype(base.stored.headers)
    readers = {name: read for name, read in base.readers.items() if name in base.names}
    tensors = itertools.chain(
        model_tensors(storage, readers, adapter.lora, dtype), storage.untrained(base.stored, dtype)
    )
    write_tensors(Path(folder), files.MODEL_WEIGHTS, tensors)
    code = files.locate(adapter.base, ["*.py"]) if "auto_map" in base.architecture.config else None
    files.write_configs(Path(folder), base.architecture.config, base.generation_config, dtype, code)


def _as_it_is(config: dict[str, Any]) -> Architecture:
    """Moving tensors is right whatever else the config says."""
    return read_architecture(config, unknown_fields(config))
