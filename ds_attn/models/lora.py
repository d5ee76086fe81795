"""LoRA's settings, and peft's files."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ds_attn.advice import nearest
from ds_attn.checkpoints.names import check_names
from ds_attn.config.settings import check_sizes
from ds_attn.models import files
from ds_attn.models.files import NamedTensors, Readers
from ds_attn.models.slots import is_adapter
from ds_attn.models.storage import cast, check_tie

_PREFIX = "base_model.model."
_ROWS = ".token_adapter.trainable_tokens_delta"  # despite its name, it holds the rows themselves
# Any other setting must be off, so that one which a later peft adds is refused too.
_PLAIN_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": (None, "none"),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # the others also change the base
}
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "modules_to_save", "trainable_token_indices"),
    # These say where the matrices are, which the tensors' names say too.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These change no result by themselves.
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "eva_config"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}


@dataclass(frozen=True)
class Lora:
    """Train `alpha / rank * B @ A` beside frozen weights.

    `targets` are Transformers' names of projections, such as "q_proj". None is all but the head.
    """

    rank: int = 16
    alpha: float = 32
    dropout: float = 0.0
    targets: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_sizes(rank=self.rank)
        if not 0 < self.alpha < math.inf:
            raise ValueError(f"LoRA's alpha must be a positive number, not {self.alpha!r}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"LoRA's dropout must be from 0 to below 1, not {self.dropout!r}")
        if self.targets is not None and (isinstance(self.targets, str) or not self.targets):
            raise ValueError(f"LoRA's targets must be a list of one name or more, not {self.targets!r}")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def chosen_targets(lora: Lora, known: Sequence[str], model: str) -> list[str]:
    """The targets among a model's projections."""
    for target in lora.targets or ():
        if target not in known:
            raise ValueError(
                f"LoRA's target {target!r} is not among {model}'s {list(known)}. "
                f"The nearest is {nearest(target, known)!r}."
            )
    return [name for name in known if lora.targets is None or name in lora.targets]


class Adapter:
    """A folder in peft's format. A setting that would make it more than `scale * B @ A` is refused."""

    def __init__(self, folder: Path) -> None:
        self.config = config = files.read_json(folder / files.ADAPTER_CONFIG)
        if unsupported := [key for key, value in config.items() if not _is_plain(key, value)]:
            settings = ", ".join(f"{key}={config[key]!r}" for key in unsupported)
            raise ValueError(
                f"{folder} is not a plain LoRA adapter: its config has {settings}. Merge it into its base "
                "with peft's merge_and_unload, and use that model."
            )
        if missing := sorted({"peft_type", "r", "lora_alpha"} - config.keys()):
            raise ValueError(f"{folder / files.ADAPTER_CONFIG} lacks {missing}")
        alpha = config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
        self.lora = Lora(config["r"], alpha, config.get("lora_dropout") or 0.0)
        self.base: str | None = config.get("base_model_name_or_path")
        self.stored = files.StoredTensors(folder, files.ADAPTER_WEIGHTS)
        self._keys = {_slot_name(key): key for key in self.stored.names if not key.endswith(_ROWS)}
        self._row_keys = {_slot_name(key): key for key in self.stored.names if key.endswith(_ROWS)}
        self.names = {*self._keys, *self._row_keys}
        self.places = {name.partition(".lora_")[0] for name in self._keys if is_adapter(name)}

    def rows_of(self, name: str) -> int | None:
        """The length of a tensor that the adapter holds whole."""
        return len(self.stored.headers[self._keys[name]]) if name in self._keys else None

    def trained_rows(self) -> list[int] | None:
        """The tokens whose rows it replaces, if it holds only those."""
        listed = self.config.get("trainable_token_indices")
        lists = list(listed.values()) if isinstance(listed, dict) else [listed]
        if any(rows != lists[0] for rows in lists):
            raise ValueError(f"{self.stored.folder} has other trainable_token_indices for each layer")
        return lists[0] if lists else None

    def over(self, base: Readers, names: Collection[str], ties: Mapping[str, str]) -> Readers:
        """`base` with the adapter's tensors added or put in. `names` are those of all the model's slots."""
        keys, row_keys = (
            {ties.get(name, name): key for name, key in held.items()} for held in (self._keys, self._row_keys)
        )
        missing = [name for name in names if is_adapter(name) and name not in keys]
        check_names(self.stored.folder, missing, {*keys, *row_keys}.difference(names))
        saved_modules = self.config.get("modules_to_save") or ()
        for name in {*ties, *ties.values()} & self._keys.keys():
            if name.removesuffix(".weight").endswith(tuple(saved_modules)):
                raise ValueError(
                    f'{self.stored.folder} has "modules_to_save" {saved_modules}, which unties the base\'s '
                    "embedding from its head. Merge it with peft's merge_and_unload, and use that model."
                )
            check_tie(self.stored, self._keys[name], keys[ties.get(name, name)])
        readers = base | {name: functools.partial(self.stored.read, key) for name, key in keys.items()}

        def with_rows(read: Callable[[], Tensor], key: str) -> Tensor:
            whole = read().clone()
            whole[self.trained_rows()] = self.stored.read(key).to(whole)
            return whole

        in_rows = {name: key for name, key in row_keys.items() if name in readers}
        return readers | {
            name: functools.partial(with_rows, readers[name], key) for name, key in in_rows.items()
        }


def read_adapter(folder: files.Folder) -> Adapter:
    """`folder` may also be a name on the Hugging Face Hub."""
    path = files.locate(folder, [files.ADAPTER_CONFIG, files.ADAPTER_WEIGHTS, "generation_config.json"])
    if not (path / files.ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{folder} is no adapter: it has no {files.ADAPTER_CONFIG}")
    return Adapter(path)


def _is_plain(key: str, value: Any) -> bool:
    if key in _PLAIN_VALUES:
        return value in _PLAIN_VALUES[key]
    return not value or key in _UNDERSTOOD


def _slot_name(key: str) -> str:
    name = key.removeprefix(_PREFIX).replace(_ROWS, ".weight")
    return name if is_adapter(name) else name.replace(".token_adapter", "").replace(".base_layer", "")


def adapter_config(lora: Lora, base: str | None) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "inference_mode": True,
    }


def adapter_tensors(config: Mapping[str, Any], readers: Readers, dtype: torch.dtype) -> NamedTensors:
    """The tensors of an adapter's file, from those that trained."""
    rows = {
        f"{module}.weight": tokens for module, tokens in (config.get("trainable_token_indices") or {}).items()
    }
    for name, read in readers.items():
        if name in rows:
            yield _PREFIX + name.removesuffix(".weight") + _ROWS, cast(read()[rows[name]], dtype)
        else:
            yield _PREFIX + name, cast(read(), dtype)
