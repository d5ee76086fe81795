"""What planning needs to know of spans: which queries a tile of keys reaches, and the reverse."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.interface import Documents, Integers


class Reach(NamedTuple):
    """For each tile of keys, two ranges of queries, by index in the row. Either may run backwards."""

    any_first: Integers  # no query outside this range sees any of the keys
    any_end: Integers
    all_first: Integers  # this range lies within the span of every key
    all_end: Integers


def reach_of_tiles(
    documents: Documents, left: int | None, row: Integers, start: Integers, stop: Integers
) -> Reach:
    """For tiles of keys `start` to `stop` of `row`, none empty. In a tree, `any_end` heeds the window too."""
    spans = documents.spans
    assert spans is not None
    row_start = row * documents.k_len
    first_key, last_key = row_start + start, row_start + stop - 1
    adjoin = len(start) > 0 and bool((first_key[1:] == last_key[:-1] + 1).all())

    def over_tiles(reduction: np.ufunc, per_key: NDArray[np.int32]) -> Integers:
        keys = per_key.ravel()
        if adjoin:
            return reduction.reduceat(keys[: last_key[-1] + 1], first_key).astype(np.int64)
        # `reduceat` takes no bound past the end, so last keys join later. Odd stretches lie between tiles.
        bounds = np.column_stack([first_key, last_key]).ravel()
        return reduction(reduction.reduceat(keys, bounds)[::2], keys[last_key], dtype=np.int64)

    all_end = over_tiles(np.minimum, spans.end)
    if spans.positions is None:
        is_seen = spans.first < spans.end
        any_first = over_tiles(np.minimum, np.where(is_seen, spans.first, documents.q_len))
        any_end = over_tiles(np.maximum, np.where(is_seen, spans.end, 0))
        return Reach(any_first, any_end, over_tiles(np.maximum, spans.first), all_end)

    any_end = over_tiles(np.maximum, spans.end)
    if left is not None:
        # The window ends with the span's last query, or else with that one's ancestor at its edge.
        depths = spans.positions.ravel()
        last = row_start + np.maximum(any_end - 1, 0)
        edge = np.minimum(depths[last], over_tiles(np.maximum, spans.positions) + left)
        by_depth = documents.plan(__name__, lambda: _by_depth(depths))
        ancestor = by_depth[np.searchsorted(by_depth, edge * len(depths) + last, "right") - 1] % len(depths)
        any_end = np.minimum(any_end, ancestor - row_start + 1)
    return Reach(start, any_end, stop - 1, all_end)  # A key's span starts with itself.


def _by_depth(depths: NDArray[np.int32]) -> Integers:
    """`depth * count + token`, sorted. A token's ancestor at a depth is the last token there before it."""
    narrow = depths.astype(np.min_scalar_type(depths.max(initial=0)))  # NumPy sorts up to 16 bits by radix
    tokens = narrow.argsort(kind="stable")
    return tokens + narrow[tokens].astype(np.int64) * len(depths)


def run_count(begin: Integers, end: Integers) -> int:
    """How many runs `transposed` would return."""
    continued = np.minimum(end[1:], end[:-1]) - np.maximum(begin[1:], begin[:-1])
    return int((end - begin).sum() - np.maximum(continued, 0).sum())


def transposed(begin: Integers, end: Integers) -> tuple[Integers, Integers, Integers]:
    """Given that column `c` holds rows `begin[c]` to `end[c]`: the runs of columns in each row.

    Returns each run's row, first column and end column, in that order of precedence. The time is linear in
    the columns and the runs, since a run starts or ends only where neighbouring columns differ.
    """
    begin, end = np.pad(begin, 1), np.pad(end, 1)

    def rows_only_in(one: slice, other: slice) -> tuple[Integers, Integers]:
        starts = np.stack([begin[one], np.maximum(begin[one], end[other])], 1).ravel()
        stops = np.stack([np.minimum(end[one], begin[other]), end[one]], 1).ravel()
        counts = np.maximum(stops - starts, 0)
        piece = np.repeat(np.arange(len(counts)), counts)
        row = np.arange(len(piece)) + (starts + counts - counts.cumsum())[piece]
        order = row.argsort(kind="stable")
        return row[order], piece[order] // 2

    earlier, later = slice(None, -1), slice(1, None)
    return *rows_only_in(later, earlier), rows_only_in(earlier, later)[1]
