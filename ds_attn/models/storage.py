"""Between a model's tensors and those in its files."""

import functools
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from ds_attn.checkpoints.names import check_names
from ds_attn.models.files import NamedTensors, Readers, StoredTensors


class Storage:
    """For files that hold each tensor under its slot's name.

    `ties` gives other names of such tensors. `untrained` are in the files, and of no use to training.
    """

    def __init__(self, ties: Mapping[str, str], untrained: Iterable[str] = ()) -> None:
        self.ties, self.untrained_names = ties, list(untrained)

    def readers(self, stored: StoredTensors, needed: Collection[str]) -> Readers:
        """How to read each needed tensor. Raises if the files are another model's."""
        keys: dict[str, str] = {}
        for key in (key for key in stored.names if not key.endswith(".inv_freq")):
            if (other := keys.setdefault(self.ties.get(key, key), key)) != key:
                check_tie(stored, other, key)
        # Sinks that the JSON section asks for start at zero.
        missing = [name for name in needed if name not in keys and not name.endswith(".sinks")]
        check_names(stored.folder, missing, keys.keys() - needed)
        return {name: functools.partial(stored.read, key) for name, key in keys.items()}

    def merged(self, name: str, weight: Tensor, adapters: Mapping[str, Tensor], scale: float) -> Tensor:
        """The tensor `name`, plus its adapter if it has one. The sum is fp32, so that it is rounded once."""
        down, up = (name.removesuffix("weight") + f"lora_{matrix}.weight" for matrix in "AB")
        if down not in adapters:
            return weight
        return weight.float().addmm(adapters[up].float(), adapters[down].float(), alpha=scale)

    def to_files(self, readers: Readers, dtype: torch.dtype) -> NamedTensors:
        """The files' tensors for these slots, read one at a time."""
        return ((name, cast(read(), dtype)) for name, read in readers.items())

    def untrained(self, source: StoredTensors | None, dtype: torch.dtype) -> NamedTensors:
        """The rest of an export, such as a vision tower, as the pretrained files have it."""
        for name in self.untrained_names:
            assert source is not None
            yield name, source.read(name)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy, since safetensors takes no views. Integers stay as they are."""
    return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def check_tie(stored: StoredTensors, first: str, second: str) -> None:
    if not torch.equal(stored.first_rows(first), stored.first_rows(second)):
        raise ValueError(f'{stored.folder} has "tie_word_embeddings", but {second} is not {first}')
