"""A layer's tensors under the names that Transformers and peft give them."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_attn.models.files import Readers
from ds_attn.nn.linear import AdaptableLinear
from ds_attn.nn.sharding import Split


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


@dataclass(frozen=True)
class Slot:
    """A parameter or buffer whose rows, before any sharding, are the tensors `names` one after another."""

    module: nn.Module
    attribute: str
    names: tuple[str, ...]
    is_vocabulary: bool = False  # it has a row for each token
    split: tuple[Split, ProcessGroup] | None = None  # how it has been cut among tensor ranks

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def is_adapter(self) -> bool:
        return is_adapter(self.names[0])

    @property
    def rows(self) -> tuple[int, ...]:
        """Of each name, if there are several."""
        is_fused = len(self.names) > 1
        return tuple(self.module.parts) if is_fused and isinstance(self.module, AdaptableLinear) else ()

    def is_stored(self, in_adapter: bool) -> bool:
        """An adapter's file has all that trains, embeddings included. A model's has all but the adapters."""
        return (self.is_adapter or self.tensor.requires_grad) if in_adapter else not self.is_adapter

    def pieces(self, whole: Tensor) -> dict[str, Tensor]:
        """Views of the whole tensor, by their names."""
        return dict(zip(self.names, whole.split(list(self.rows)) if self.rows else [whole], strict=True))

    def generator(self, seed: int) -> torch.Generator:
        """One that depends on the name alone."""
        return torch.Generator(self.tensor.device).manual_seed(zlib.crc32(f"{seed} {self.names[0]}".encode()))

    @torch.no_grad()
    def read_into(self, whole: Tensor, readers: Readers, old_sizes: Collection[int | None] = ()) -> None:
        """If the vocabulary has grown from one of `old_sizes`, its new rows become the mean of the old."""
        for name, piece in self.pieces(whole).items():
            tensor = readers[name]()
            if self.is_vocabulary and len(tensor) in old_sizes and tensor.shape[1:] == piece.shape[1:]:
                piece[len(tensor) :] = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
                piece = piece[: len(tensor)]
            if tensor.shape != piece.shape or tensor.is_floating_point() != piece.is_floating_point():
                raise ValueError(
                    f"{name} in the files is {tensor.dtype} {list(tensor.shape)}, "
                    f"but the model needs {piece.dtype} {list(piece.shape)}"
                )
            piece.copy_(tensor)
