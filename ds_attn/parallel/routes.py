"""Moves chosen tokens from the ranks that hold them to the ranks that want them, and results back."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_attn.backends.interface import Integers


class Route:
    """`wanted` has each rank's tokens, in the order in which it gets them. One wanted twice travels once.

    Token `t` lies on rank `home[t]`, at index `place[t]` of the first axis. Both ways return at once, with a
    function that waits for the transfer.
    """

    def __init__(
        self,
        wanted: Sequence[Integers],
        home: Integers,
        place: Integers,
        group: ProcessGroup,
        device: torch.device,
    ) -> None:
        rank, self._group = group.rank(), group
        sent = [np.unique(place[tokens[home[tokens] == rank]]) for tokens in wanted]
        own = wanted[rank]
        received, order = np.unique(home[own] * len(home) + place[own], return_inverse=True)
        self._sent_counts = [len(places) for places in sent]
        self._received_counts = np.bincount(received // len(home), minlength=group.size()).tolist()
        self._sent = torch.from_numpy(np.concatenate(sent)).to(device, non_blocking=True)
        in_order = np.array_equal(order, np.arange(len(order)))
        self._order = None if in_order else torch.from_numpy(order).to(device, non_blocking=True)
        self._is_shared = int(self._sent.numel()) > len(np.unique(np.concatenate(sent)))

    def fetch(self, held: Tensor) -> Callable[[], Tensor]:
        wait = self._start(held.index_select(0, self._sent), self._sent_counts, self._received_counts)
        order = self._order
        return wait if order is None else lambda: wait().index_select(0, order)

    def give_back(self, results: Tensor, zeros: Tensor, deterministic: bool) -> Callable[[], None]:
        """Fills `zeros`, which is shaped as what was held, with the sum of all ranks' results for a token."""
        if self._order is not None:
            results = _sums(results, self._order, sum(self._received_counts), deterministic).to(results.dtype)
        wait = self._start(results, self._received_counts, self._sent_counts)

        def finish() -> None:
            if self._is_shared:
                zeros.copy_(_sums(wait(), self._sent, len(zeros), deterministic))
            else:
                zeros.index_copy_(0, self._sent, wait())

        return finish

    def _start(self, tokens: Tensor, sent: list[int], received: list[int]) -> Callable[[], Tensor]:
        result = tokens.new_empty(sum(received), *tokens.shape[1:])
        work = dist.all_to_all_single(result, tokens.contiguous(), received, sent, self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return result

        return wait


def _sums(terms: Tensor, index: Tensor, count: int, deterministic: bool) -> Tensor:
    terms = terms.to(torch.promote_types(terms.dtype, torch.float32))
    sums = terms.new_zeros(count, *terms.shape[1:])
    if deterministic and terms.is_cuda:  # this one sorts, where the other uses atomic additions
        return sums.index_put_((index,), terms, accumulate=True)
    return sums.index_add_(0, index, terms)
