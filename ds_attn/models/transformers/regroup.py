"""The documents of packed rows as batches of their own, for layers that cannot keep them apart."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_MOST_PADDING = 0.25  # of a batch's tokens. Fewer, larger batches take less of the host's time


@dataclass(frozen=True)
class DocumentBatch:
    """Documents of about one length, one a row. Padding comes last, where no causal model sees it."""

    places: Tensor  # [documents, length]: where each token lies in the flattened micro-batch
    real: Tensor  # the same shape: False for padding


def regroup(positions: Tensor, device: torch.device, pads: bool = True) -> tuple[list[DocumentBatch], Tensor]:
    """The batches for `[rows, length]` positions on the host, and the index that `restore` needs.

    Without `pads`, only documents of the same length share a batch.
    """
    rows = positions.numpy()
    continues = np.pad((np.diff(rows) == 1) & (rows[:, :-1] >= 0), ((0, 0), (1, 0)))
    bounds = np.append(np.flatnonzero(~continues), rows.size)
    is_document = rows.ravel()[bounds[:-1]] >= 0
    starts, lengths = bounds[:-1][is_document], np.diff(bounds)[is_document]
    if not len(starts):  # every layer must still run, to keep step with other replicas
        starts, lengths = np.zeros(1, int), np.zeros(1, int)
    longest_first = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[longest_first], lengths[longest_first]
    batches, way_back, done = [], np.zeros(rows.size, np.int64), 0
    while len(starts):
        padded = lengths[0] * np.arange(1, len(lengths) + 1)
        count = int((padded <= (1 + _MOST_PADDING * pads) * lengths.cumsum()).sum())
        offsets = np.arange(max(lengths[0], 2))  # some models take a lone token for a step of generation
        real = offsets < lengths[:count, None]
        places = starts[:count, None] + offsets * real
        way_back[places[real]] = done + np.flatnonzero(real)
        on_device = (torch.from_numpy(array).to(device, non_blocking=True) for array in (places, real))
        batches.append(DocumentBatch(*on_device))
        starts, lengths, done = starts[count:], lengths[count:], done + real.size
    return batches, torch.from_numpy(way_back).view(rows.shape).to(device, non_blocking=True)


def restore(hidden: list[Tensor], way_back: Tensor) -> Tensor:
    """The batches' hidden states in the micro-batch's own rows. Its padding gets some token's."""
    return torch.nn.functional.embedding(way_back, torch.cat([batch.flatten(0, 1) for batch in hidden]))
