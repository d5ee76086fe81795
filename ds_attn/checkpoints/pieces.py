"""Where a rank's elements lie in the whole, named tensors of a checkpoint.

Tensor ranks cut a parameter along an axis, ZeRO then cuts it anywhere in its flattened form, and one
parameter may be several named tensors. All three come down to boxes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ds_attn._deepspeed.parameters import full_shape
from ds_attn.nn.sharding import Split

Numbers = tuple[int, ...]  # one for each axis


class Piece(NamedTuple):
    """A box of the whole tensor `key`, as a view of memory that this rank holds."""

    key: str
    whole_shape: Numbers
    offsets: Numbers
    values: Tensor

    @classmethod
    def whole(cls, key: str, values: Tensor) -> "Piece":
        return cls(key, tuple(values.shape), (0,) * values.ndim, values)


class _Run(NamedTuple):
    """Indices along one axis that follow each other both in a rank's tensor and in the whole."""

    local: int
    whole: int
    length: int


@dataclass(frozen=True)
class Entry:
    """A parameter or buffer whose rows, before any sharding, are the tensors `names` one after another."""

    tensor: Tensor
    names: tuple[str, ...]
    rows: Numbers = ()  # of each name, if there are several
    split: Split | None = None
    tensor_rank: int = 0
    tensor_ranks: int = 1
    aliases: tuple[str, ...] = ()  # other names of a tensor that modules share

    @property
    def whole_shapes(self) -> dict[str, Numbers]:
        shape = list(full_shape(self.tensor))
        if self.split:
            shape[self.split.dim] = sum(self.split.parts)
        if not self.rows:
            return {self.names[0]: tuple(shape)}
        return {name: (rows, *shape[1:]) for name, rows in zip(self.names, self.rows, strict=True)}

    def pieces(self, prefix: str, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """`values` has this rank's shape of the tensor, or is its flattened elements from `start` on."""
        shape = tuple(full_shape(self.tensor))
        regions, done = list(self._regions(shape)), 0
        for offsets, sizes in boxes(shape, start, start + values.numel()):
            box = values if values.shape == sizes else values[done : done + math.prod(sizes)].view(sizes)
            done += box.numel()
            for name, whole_shape, runs in regions:
                shared = [_within(*axis) for axis in zip(runs, offsets, sizes, strict=True)]
                if all(run.length > 0 for run in shared):
                    view = box[tuple(slice(run.local, run.local + run.length) for run in shared)]
                    yield Piece(prefix + name, whole_shape, tuple(run.whole for run in shared), view)

    def _regions(self, shape: Numbers) -> Iterator[tuple[str, Numbers, list[_Run]]]:
        for runs in self._shares(shape):
            first_row = 0
            for name, whole_shape in self.whole_shapes.items():
                if not self.rows:
                    yield name, whole_shape, runs
                    continue
                low = max(runs[0].whole, first_row)
                high = min(runs[0].whole + runs[0].length, first_row + whole_shape[0])
                rows = _Run(runs[0].local + low - runs[0].whole, low - first_row, high - low)
                yield name, whole_shape, [rows, *runs[1:]]
                first_row += whole_shape[0]

    def _shares(self, shape: Numbers) -> Iterator[list[_Run]]:
        """What this rank has of each of the split's parts, which `Tensor.chunk` cuts: a run for each axis."""
        runs = [_Run(0, 0, size) for size in shape]
        if self.split is None:
            yield runs
            return
        local = whole = 0
        for part in self.split.parts:
            chunk = -(-part // self.tensor_ranks)
            length = max(min(chunk, part - chunk * self.tensor_rank), 0)
            runs[self.split.dim] = _Run(local, whole + chunk * self.tensor_rank, length)
            yield list(runs)
            local, whole = local + length, whole + part


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Numbers, Numbers]]:
    """The offsets and sizes of the fewest boxes that hold a flattened tensor's `start:stop`, in order."""
    if stop <= start:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within == 0 and stop - start >= row:
            count = (stop - start) // row
            yield (index, *[0] * len(shape[1:])), (count, *shape[1:])
            start += count * row
        else:
            end = min(stop - index * row, row)
            yield from (((index, *offsets), (1, *sizes)) for offsets, sizes in boxes(shape[1:], within, end))
            start = index * row + end


def _within(run: _Run, offset: int, size: int) -> _Run:
    """The part of a run that lies in a box, with `local` counted from the box's edge."""
    low, high = max(run.local, offset), min(run.local + run.length, offset + size)
    return _Run(low - offset, run.whole + low - run.local, high - low)
