"""Reads any boxes of a checkpoint's tensors, whichever ranks wrote them. It needs no ranks itself."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ds_attn.checkpoints.folder import Checkpoint, DamagedFile
from ds_attn.checkpoints.pieces import Numbers, Piece
from ds_attn.checkpoints.values import dtype_of

INDEX, STATE = "index.json", "state.json"
# A tensor's key starts with one of these, and its files' names with the same word.
WEIGHTS, OPTIMIZER, VALUES = "weights/", "optimizer/", "values/"


def file_of(key: str, rank: int | str) -> str:
    """The name of the file in which a rank stores its boxes of a tensor."""
    return f"{key.partition('/')[0]}-{rank:0>5}.safetensors"


def name_in_file(key: str, offsets: Sequence[int], is_whole: bool) -> str:
    return key if is_whole else f"{key}@{','.join(map(str, offsets))}"


class Contents:
    """The tensors of a checkpoint of format 2. The caller has checked its files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.index: dict[str, Any] = json.loads((checkpoint.folder / INDEX).read_bytes())

    def names(self, prefix: str) -> list[str]:
        return [key.removeprefix(prefix) for key in self.index if key.startswith(prefix)]

    def shape(self, key: str) -> Numbers:
        return tuple(self.index[key]["shape"])

    def dtype(self, key: str) -> torch.dtype:
        return dtype_of(self.index[key]["dtype"])

    def read(self, key: str) -> Tensor:
        """The whole tensor, on the host."""
        whole = torch.empty(self.shape(key), dtype=self.dtype(key))
        self.fill([Piece.whole(key, whole)])
        return whole

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> None:
        """Copies the stored values into the pieces, in their dtypes."""
        copies: dict[str, list[tuple[str, tuple[slice, ...], Tensor]]] = {}  # by file, to open each once
        for piece in pieces:
            entry = self.index[piece.key]
            for overlap in self._overlaps(piece):
                file, offsets, sizes = entry["boxes"][overlap.storage_index.index]
                name = name_in_file(piece.key, offsets, sizes == entry["shape"])
                source = _slices(overlap.storage_offsets, overlap.lengths)
                target = piece.values[_slices(overlap.dest_offsets, overlap.lengths)]
                copies.setdefault(file, []).append((name, source, target))
        folder = self._checkpoint.folder
        for file, of_file in copies.items():
            if file not in self._checkpoint.files or os.sep in file:
                raise DamagedFile(folder / INDEX, f"names {file!r}, which is not beside it")
            with safe_open(folder / file, "pt") as tensors:
                for name, source, target in of_file:
                    target.copy_(tensors.get_slice(name)[source] if source else tensors.get_tensor(name))

    def _overlaps(self, piece: Piece) -> list[dcp.ReadItem]:
        """Where the stored boxes meet the piece."""
        key, wanted = piece.key, dcp.ChunkStorageMetadata(torch.Size(piece.offsets), piece.values.shape)
        boxes = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for _, *box in self.index[key]["boxes"]]
        properties = dcp.metadata.TensorProperties(self.dtype(key))
        stored = dcp.TensorStorageMetadata(properties, torch.Size(self.shape(key)), boxes)
        overlaps = create_read_items_for_chunk_list(key, stored, [wanted])
        if sum(math.prod(overlap.lengths) for overlap in overlaps) != piece.values.numel():
            raise ValueError(f"The checkpoint does not hold each element of {key} once")
        return overlaps


def weight_readers(checkpoint: Checkpoint) -> dict[str, Callable[[], Tensor]]:
    """For each weight's name, a function that reads it whole."""
    checkpoint.check_files((INDEX, WEIGHTS.rstrip("/")))
    contents = Contents(checkpoint)
    return {name: functools.partial(contents.read, WEIGHTS + name) for name in contents.names(WEIGHTS)}


def _slices(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
