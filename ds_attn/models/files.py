"""The files of a Transformers or peft folder."""

import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ds_attn.advice import how_to_install
from ds_attn.checkpoints.values import dtype_name

Folder = str | os.PathLike[str]
Readers = dict[str, Callable[[], Tensor]]  # by name
NamedTensors = Iterator[tuple[str, Tensor]]
MODEL_WEIGHTS = "model.safetensors"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def locate(name_or_folder: Folder, patterns: list[str]) -> Path:
    """The folder itself, or a Hub model's cached copy of the files that match."""
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    if not isinstance(name_or_folder, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name_or_folder):
        raise FileNotFoundError(f"There is no model folder {str(name_or_folder)!r}")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError(
            f"There is no model folder {name_or_folder!r}. "
            f"For a model on the Hugging Face Hub, {how_to_install('transformers')}"
        ) from None
    try:
        return Path(snapshot_download(name_or_folder, allow_patterns=patterns))
    except Exception as error:  # the Hub's errors share no base class
        raise FileNotFoundError(
            f"There is no model folder {name_or_folder!r}, and the Hugging Face Hub gave none: {error}"
        ) from error


def locate_model(name_or_folder: Folder, allow_pickle: bool = False) -> Path:
    folder = locate(name_or_folder, ["config.json", "generation_config.json", "model*.safetensors*"])
    if allow_pickle and not any(folder.glob("model*.safetensors")):
        return locate(name_or_folder, ["pytorch_model*.bin*"])
    return folder


def read_model_config(name_or_folder: Folder) -> dict[str, Any]:
    """A model's config.json as it is written. No code runs, and no weights are fetched."""
    folder = locate(name_or_folder, ["config.json", ADAPTER_CONFIG])
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(
            f"{name_or_folder} holds an adapter, not a model. Train it further with --model BASE --adapter "
            f"{name_or_folder}, or merge it into its base first, as `ds-attn export` does."
        )
    return read_json(folder / "config.json")


def read_generation_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "generation_config.json"
    return read_json(path) if path.is_file() else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return contents


def write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def write_configs(
    folder: Path,
    config: dict[str, Any],
    generation: dict[str, Any] | None,
    dtype: torch.dtype,
    code: Path | None,
) -> None:
    """`code` is the folder of a model that Transformers runs only as remote code. Nothing here runs it."""
    kept = {key: value for key, value in config.items() if key != "torch_dtype"}
    write_json(folder / "config.json", kept | {"dtype": dtype_name(dtype)})
    write_generation_config(folder, generation)
    for path in code.glob("*.py") if code and code.resolve() != folder.resolve() else ():
        shutil.copyfile(path, folder / path.name)


def write_generation_config(folder: Path, contents: dict[str, Any] | None) -> None:
    if contents is not None:
        write_json(folder / "generation_config.json", contents)


def main_dtype(headers: Mapping[str, Tensor]) -> torch.dtype:
    """That of the largest tensor of floats."""
    return max((tensor for tensor in headers.values() if tensor.is_floating_point()), key=Tensor.numel).dtype


class StoredTensors:
    """A folder's tensors by name. Opening reads only headers; each tensor is read when it is asked for."""

    def __init__(self, folder: Path, weights: str = MODEL_WEIGHTS, allow_pickle: bool = False) -> None:
        self.folder = folder
        self._sources: dict[str, tuple[Callable[[str], Tensor], Callable[[str], Any]]] = {}  # whole, and lazy
        for path in _shards(folder, weights) or _pickled_shards(folder, weights, allow_pickle):
            self._open(path)

    def _open(self, path: Path) -> None:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            names, read, sample = list(tensors), tensors.__getitem__, tensors.__getitem__
        else:
            try:
                file = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from None
            names, read, sample = file.keys(), file.get_tensor, file.get_slice
        self._sources |= dict.fromkeys(names, (read, sample))

    def close(self) -> None:
        self._sources.clear()

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    def read(self, name: str) -> Tensor:
        return self._sources[name][0](name)

    @functools.cached_property
    def headers(self) -> dict[str, Tensor]:
        """Every tensor's shape and dtype, on the meta device."""

        def header(lazy: Any) -> Tensor:
            if isinstance(lazy, Tensor):
                return lazy.to("meta")
            shape = lazy.get_shape()
            return torch.empty(shape, dtype=(lazy[:0] if shape else lazy[...]).dtype, device="meta")

        return {name: header(lazy(name)) for name, (_, lazy) in self._sources.items()}

    def first_rows(self, name: str) -> Tensor:
        """Enough to tell that a tensor differs from another, without reading it all."""
        return self._sources[name][1](name)[:64]


def _shards(folder: Path, weights: str) -> list[Path]:
    if (folder / weights).is_file():
        return [folder / weights]
    index = folder / f"{weights}.index.json"
    if not index.is_file():
        return []
    names = sorted(set(read_json(index).get("weight_map", {}).values()))
    for name in names:
        path, suffix = folder / name, Path(weights).suffix
        if path.name != name or path.suffix != suffix or not path.is_file():
            raise FileNotFoundError(f"{index} lists {name!r}, which is not a {suffix} file beside it")
    return [folder / name for name in names]


def _pickled_shards(folder: Path, weights: str, allow_pickle: bool) -> list[Path]:
    paths = _shards(folder, "pytorch_model.bin") if weights == MODEL_WEIGHTS else []
    if not paths:
        raise FileNotFoundError(f"{folder} has no {weights}")
    if not allow_pickle:
        raise ValueError(
            f"{folder} has no safetensors, only the pickle {paths[0].name}. "
            "Pass allow_pickle=True if you trust it."
        )
    return paths
