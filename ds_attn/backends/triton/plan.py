"""The work lists, built on the host once per `Documents`. `walk.py` reads them on the device."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ds_attn.backends.interface import Documents, Layout, Options
from ds_attn.backends.tables import DeviceTables
from ds_attn.backends.triton.tiles import Tiles


class Entry(NamedTuple):
    """The columns of the table of work items. `Item` and `Walk` in walk.py explain them."""

    document: Any
    row: Any
    q_start: Any
    q_length: Any
    k_start: Any
    k_length: Any
    lowest: Any
    highest: Any
    first: Any
    begin: Any
    interior_begin: Any
    interior_end: Any
    end: Any
    held_block: Any
    lists_per_head: Any


class Plan(NamedTuple):
    items: DeviceTables  # An `Entry` per held tile.
    lists: DeviceTables | None  # With a layout: the blocks that each held block sees, as compressed rows.


def plan(documents: Documents, options: Options, tiles: Tiles, hold_keys: bool, device: torch.device) -> Plan:
    def build() -> Plan:
        layout, lists, lists_per_head = options.layout, None, 0
        if layout is not None and documents.q_length.any() and documents.k_length.any():
            q_blocks = int(_ceil_div(documents.q_length, layout.block).max())
            k_blocks = int(_ceil_div(documents.k_length, layout.block).max())
            lists, lists_per_head = _block_lists(layout, q_blocks, k_blocks, hold_keys, device)
        items = work_items(documents, options, tiles, hold_keys, lists_per_head)
        return Plan(DeviceTables([items], device), lists)

    mask = (options.left, options.right, options.layout)
    return documents.plan((__name__, mask, tiles, hold_keys, device), build)


def work_items(
    documents: Documents, options: Options, tiles: Tiles, hold_keys: bool, lists_per_head: int = 0
) -> NDArray[np.int32]:
    """A document's tiles stay together, for the sake of the L2 cache, and the longest work comes first."""
    counts = _ceil_div(documents.k_length if hold_keys else documents.q_length, tiles.held)
    document = np.repeat(np.arange(len(counts)), counts)
    first = (np.arange(len(document)) - (counts.cumsum() - counts)[document]) * tiles.held
    q_length, k_length = documents.q_length[document], documents.k_length[document]

    left, right = options.finite_sides(documents)
    lowest = np.maximum(k_length - q_length - left, -q_length)
    highest = np.minimum(k_length - q_length + right, k_length)

    # Held token t sees the streamed tokens from t + low to t + high.
    low, high = (-highest, -lowest) if hold_keys else (lowest, highest)
    held_length, length = (k_length, q_length) if hold_keys else (q_length, k_length)
    last = np.minimum(first + tiles.held, held_length) - 1
    seen_begin, seen_end = (first + low).clip(0, length), (last + high + 1).clip(0, length)
    begin = seen_begin // tiles.streamed
    end = np.where(seen_end > seen_begin, _ceil_div(seen_end, tiles.streamed), begin)
    interior_begin = _ceil_div(last + low, tiles.streamed).clip(begin, end)
    interior_end = (np.minimum(first + high + 1, length) // tiles.streamed).clip(interior_begin, end)

    held_block = first // (options.layout.block if options.layout else 1)
    columns = Entry(
        *(document, documents.row[document]),
        *(documents.q_start[document], q_length, documents.k_start[document], k_length),
        *(lowest, highest, first),
        *(begin, interior_begin, interior_end, end),
        *(held_block, np.full_like(first, lists_per_head)),
    )
    order = np.lexsort((begin - end, document, -q_length * k_length))
    return np.stack(columns, axis=1, dtype=np.int32)[order]


@lru_cache(maxsize=32)
def _block_lists(
    layout: Layout, q_blocks: int, k_blocks: int, hold_keys: bool, device: torch.device
) -> tuple[DeviceTables, int]:
    """Compressed rows of the layout, and the step from one head's rows to the next's (0 if they share)."""
    visible = layout.blocks(q_blocks, k_blocks)
    if hold_keys:
        visible = visible.swapaxes(1, 2)
    offsets = np.concatenate(([0], visible.sum(-1, dtype=np.int64).cumsum()))
    lists = np.broadcast_to(np.arange(visible.shape[2], dtype=np.int32), visible.shape)[visible]
    return DeviceTables([offsets, lists], device), visible.shape[1] if len(visible) > 1 else 0


def _ceil_div(numbers: NDArray[np.int64], divisor: int) -> NDArray[np.int64]:
    return -(-numbers // divisor)
