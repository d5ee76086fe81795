"""Finds the documents in a row of a Transformers model, and its chunks and blocks as spans."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_attn.compat.transformers.rules import Rule
from ds_attn.ops import Packing


class _Given(threading.local):  # recomputation runs on autograd's thread
    positions: Tensor | None = None


given = _Given()


@contextlib.contextmanager
def given_positions(position_ids: Tensor | None) -> Iterator[None]:
    """Attention reads its documents from these, as our own layers do, whatever the model makes of its own.

    The caller answers for the model's other layers, should they pass information between tokens.
    """
    outer, given.positions = given.positions, position_ids
    try:
        yield
    finally:
        given.positions = outer


def counts_tokens(positions: Any, batch: int, seq: int) -> bool:
    """Whether these are positions in text. Those in an image have more axes, and may be floats."""
    is_integer = isinstance(positions, Tensor) and not positions.is_floating_point()
    return is_integer and seq > 1 and positions.shape in ((batch, seq), (1, seq))


def restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """For each place but the first, whether a document starts there.

    One does where the positions go back or stay at the row's lowest. They may jump ahead, as they do for
    tokens that stand for more text, and count padding or not. Without `real`, -1 marks padding.
    """
    real = positions >= 0 if real is None else real
    positions = positions.to(real.device).expand(real.shape)
    places = torch.arange(real.shape[1], device=real.device)
    previous = torch.where(real, places, -1).cummax(1).values[:, :-1]
    lowest = positions.masked_fill(~real, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    goes_back = positions[:, 1:] < positions.gather(1, previous.clamp(min=0))
    return real[:, 1:] & (previous >= 0) & (goes_back | (positions[:, 1:] == lowest))


def places_in_documents(positions: Tensor, real: Tensor | None, rule: Rule) -> Tensor:
    """Each token's index from the start of its document. One alone in its row counts its padding too."""
    numbers = rule.document_numbers
    starts = restarts(positions, real) if numbers is None else numbers.diff() != 0
    if real is not None:
        starts = starts | (real[:, 1:] & (real.cumsum(1)[:, :-1] == 0) & starts.any(1, keepdim=True))
    return torch.arange(positions.shape[1], device=starts.device) - _runs(starts)[0]


def packing_of_starts(starts: Tensor, real: Tensor | None) -> Packing:
    positions = pad(1 + starts.long(), (1, 0)).cumsum(1)  # a step of 2 starts a document
    return Packing.from_position_ids(positions if real is None else positions.masked_fill(~real, -1))


def spans_of(rule: Rule, starts: Tensor, real: Tensor, q_length: int, kv_offset: int) -> Packing | None:
    """The spans of a causal rule, or None if a block lies in pieces. The tensors are the keys', on the host.

    The queries are the last `q_length` of those tokens, and a cache has dropped `kv_offset` before them.
    """
    length = real.shape[1]
    places = torch.arange(length).expand(real.shape)
    document_start, end = _runs(starts)
    first = places
    if rule.left_outside_blocks is not None:
        end = end.minimum(places + rule.left_outside_blocks + 1)
    if rule.chunk_size is not None and rule.left_padding is not None:
        origin = document_start.where(document_start > 0, rule.left_padding.cpu()[:, None] - kv_offset)
        end = end.minimum(places + rule.chunk_size - (places - origin) % rule.chunk_size)
    if rule.blocks is not None:
        blocks = rule.blocks.cpu()[:, kv_offset : kv_offset + length].masked_fill(~real, -1)
        block_start, block_end = _runs(starts | (blocks.diff() != 0))
        opens = (block_start == places) & (blocks >= 0)
        opened = torch.stack([opens.nonzero()[:, 0], document_start[opens], blocks[opens]], 1)
        if len(opened) and len(opened.unique(dim=0)) < len(opened):
            return None
        first, end = block_start.where(blocks >= 0, first), end.maximum(block_end * (blocks >= 0))
    return Packing.from_spans(*((bound - (length - q_length)).clamp(min=0) * real for bound in (first, end)))


def _runs(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Where each place's run starts and ends, given whether one starts at each place but the first."""
    length = starts.shape[1] + 1
    places = torch.arange(1, length, device=starts.device)
    start = pad(places * starts, (1, 0)).cummax(1).values
    end = pad(places.where(starts, length), (0, 1), value=length).flip(1).cummin(1).values.flip(1)
    return start, end
