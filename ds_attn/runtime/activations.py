"""Where a checkpoint's inputs wait for the backward pass: the "activation_checkpointing" section."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_attn.parallel.slices import join_slices, own_slice
from ds_attn.runtime.offload import Offloader

_CHECKPOINTS_PER_BLOCK = 8
_ALIGNMENT = 256  # bytes


class ActivationStore:
    """Stores an activation split over the model ranks, in host memory, in shared blocks, or as it is."""

    def __init__(self, section: Mapping[str, Any], tensor_group: ProcessGroup | None) -> None:
        self._group = tensor_group if section.get("partition_activations") else None
        self._on_host = bool(section.get("cpu_checkpointing"))
        self._offloader = Offloader()
        self._arena = None
        if section.get("contiguous_memory_optimization"):
            self._arena = _Arena(section.get("number_checkpoints") or _CHECKPOINTS_PER_BLOCK)
        # Only data that every model rank holds can be split. Comparing makes the host wait, so it stops
        # after a step in which all was the same.
        self._comparing = True
        self._verdicts: set[bool] = set()

    def end_step(self) -> None:
        self._offloader.release()
        if self._verdicts == {True}:
            self._comparing = False

    def put(self, tensor: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The tensor to save, and the function that turns it back into `tensor`."""
        has_no_options = self._group is None and not self._on_host and self._arena is None
        if has_no_options or not _is_worth_storing(tensor):
            return tensor, lambda same: same
        data = tensor.detach()
        group = self._group if self._group is not None and self._is_replicated(data) else None
        piece = own_slice(data, group)
        device = torch.device("cpu") if self._on_host else data.device
        pinned = self._on_host and data.is_cuda
        if self._arena is None:
            stored = torch.empty(len(piece), dtype=data.dtype, device=device, pin_memory=pinned)
        else:
            stored = self._arena.take(len(piece), data.dtype, device, pinned)
        if pinned:
            fetch = self._offloader.send(piece, stored)
        else:
            stored.copy_(piece, non_blocking=True)
        shape, strides, home, requires_grad = data.shape, data.stride(), data.device, tensor.requires_grad

        def restore(stored: Tensor) -> Tensor:
            whole = join_slices(fetch() if pinned else stored.to(home), shape, group)
            if whole.stride() != strides:  # other strides could lead recomputation to other kernels
                whole = whole.new_empty_strided(shape, strides).copy_(whole)
            return whole.detach().requires_grad_(requires_grad)

        return stored, restore

    def _is_replicated(self, tensor: Tensor) -> bool:
        if not self._comparing:
            return True
        same = self._all_agree(tensor.numel(), tensor.device)
        if same:
            joined = join_slices(own_slice(tensor, self._group), tensor.shape, self._group)
            equal = bool(((joined == tensor) | (joined.isnan() & tensor.isnan())).all())
            same = self._all_agree(equal, tensor.device) and equal
        self._verdicts.add(same)
        return same

    def _all_agree(self, value: int, device: torch.device) -> bool:
        extremes = torch.tensor([int(value), -int(value)], device=device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._group)
        return bool(extremes.sum() == 0)


def _is_worth_storing(tensor: Tensor) -> bool:
    """An expanded tensor is smaller as it is."""
    is_dense = tensor.layout == torch.strided and 0 not in tensor.stride()
    return tensor.is_floating_point() and is_dense and tensor.numel() > 0


class _Arena:
    """Cuts tensors of any size from large blocks. A block is freed with the last tensor cut from it."""

    def __init__(self, tensors_per_block: int) -> None:
        self._tensors_per_block = tensors_per_block
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, length: int, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
        size = -(-length * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        if len(self._rest) < size or self._rest.device != device:
            total = size * self._tensors_per_block
            self._rest = torch.empty(total, dtype=torch.uint8, device=device, pin_memory=pinned)
        cut, self._rest = self._rest[:size], self._rest[size:]
        # `.data` has a version counter of its own, so filling the next tensor does not outdate this one.
        return cut.view(dtype)[:length].data
