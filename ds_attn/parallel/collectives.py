"""Collectives, differentiable for tensor and sequence parallelism. A group of one rank is None."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_FIRST_TAG = 2**20  # far above those of a pipeline's links
_inboxes: WeakKeyDictionary[ProcessGroup, dict[object, "_Inbox"]] = WeakKeyDictionary()


def size_of(group: ProcessGroup | None) -> int:
    return 1 if group is None else dist.get_world_size(group)


def rank_in(group: ProcessGroup | None) -> int:
    return 0 if group is None else dist.get_rank(group)


def gather_objects(value: Any, group: ProcessGroup | None) -> list[Any]:
    """Each rank's `value`, which must pickle, in rank order."""
    if group is None:
        return [value]
    values = [None] * size_of(group)
    dist.all_gather_object(values, value, group=group)
    return values


def small_sum(vector: Tensor, group: ProcessGroup | None) -> Tensor:
    """The sum over the ranks of a few numbers, for which only the latency counts. It may be in place."""
    if group is None or size_of(group) == 1:
        return vector
    if not vector.is_cpu:
        dist.all_reduce(vector, group=group)
        return vector
    inboxes = _inboxes.setdefault(group, {})
    if (kind := (len(vector), vector.dtype)) not in inboxes:
        inboxes[kind] = _Inbox(group, vector, _FIRST_TAG + len(inboxes))
    return inboxes[kind].exchange(group, vector).sum(0)


class _Inbox:
    """A collective of gloo's takes a second thread and a handshake with each peer, while all ranks wait.

    Here the receives of the next sum are posted ahead, so it takes one message to each peer.
    """

    def __init__(self, group: ProcessGroup, like: Tensor, tag: int) -> None:
        self._tag, self._peers = tag, [peer for peer in range(group.size()) if peer != group.rank()]
        self._listen(group, like)

    def exchange(self, group: ProcessGroup, vector: Tensor) -> Tensor:
        """Every rank's vector, in rank order."""
        everyone = self._everyone
        own = everyone[group.rank()].copy_(vector)
        for work in (*[group.send([own], peer, self._tag) for peer in self._peers], *self._receives):
            work.wait()
        self._listen(group, vector)
        return everyone

    def _listen(self, group: ProcessGroup, like: Tensor) -> None:
        with torch.inference_mode(False):  # an evaluation may post what a training step fills
            self._everyone = like.new_empty(group.size(), len(like))
        self._receives = [group.recv([self._everyone[peer]], peer, self._tag) for peer in self._peers]


def sum_gradient(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Mark a tensor that is the same on all ranks, and of which each rank sees part of the gradient."""
    return tensor if group is None else _SumGradient.apply(tensor, group)


def sum_value(tensor: Tensor, group: ProcessGroup | None) -> Tensor:
    """Add the ranks' partial results. Every rank then gets the whole gradient."""
    return tensor if group is None else _SumValue.apply(tensor, group)


def split_heads(parts: list[Tensor], lengths: list[int], group: ProcessGroup) -> tuple[Tensor, ...]:
    """Trade `[batch, own tokens, all heads, dim]` for `[batch, all tokens, own heads, dim]`."""
    ranks, own_length = group.size(), lengths[group.rank()]
    by_rank = [part.unflatten(2, (ranks, -1)).permute(2, 1, 0, 3, 4) for part in parts]
    received = _AllToAll.apply(torch.cat(by_rank, dim=3).flatten(0, 1), [own_length] * ranks, lengths, group)
    return received.transpose(0, 1).split([part.shape[3] for part in by_rank], dim=2)


def split_tokens(heads: Tensor, lengths: list[int], group: ProcessGroup) -> Tensor:
    """The inverse of `split_heads`, for one tensor."""
    ranks, own_length = group.size(), lengths[group.rank()]
    received = _AllToAll.apply(heads.transpose(0, 1), lengths, [own_length] * ranks, group)
    return received.unflatten(0, (ranks, own_length)).permute(2, 1, 0, 3, 4).flatten(2, 3)


def _summed(tensor: Tensor, group: ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)  # hooks may hold the original
    dist.all_reduce(total, group=group)
    return total


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None


class _SumValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
