"""Deals the queries of whole rows out to context ranks, so that all get equal tokens and equal work.

Tokens are numbered row after row through the batch. Every rank works out the same shares, on the host.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.interface import Documents, Integers, Options
from ds_attn.ops import Packing

_BLOCKS_PER_RANK = 2048  # queries are dealt in blocks, so that the search does not grow with the length
_TOLERANCE = 0.005  # of a rank's work; among stretches this good, it takes the one that moves the least


class Share(NamedTuple):
    """One rank's call of attention, on one row."""

    queries: Integers
    keys: Integers  # only those that its queries see; one may stand several times
    packing: Packing
    keeps_distances: bool  # if not, the packing is spans, which hold the causal mask and the window too
    pairs: int  # of a query and a key that it sees


class _Sight(NamedTuple):
    """For each token: its document's first token, and the queries that see it as a key."""

    start: Integers
    first: Integers
    end: Integers


def deal(documents: Documents, options: Options, has_alibi: bool, home: Integers, ranks: int) -> list[Share]:
    """Each rank's share. `home` has the rank that holds each token."""
    left, right = options.finite_sides(documents)
    is_tree = documents.spans is not None and documents.spans.positions is not None
    # A tree's window counts positions, not places, so only a path laid out in a line can take it.
    in_line = options.right == 0 and documents.spans is None
    in_line |= is_tree and (has_alibi or options.left is not None)
    if has_alibi and not in_line:
        raise ValueError('with "ds_attn.context_parallel_size", alibi needs causal documents or trees')
    sight = _sight_of(documents, len(home) if is_tree else left, right)
    changes = (np.bincount(bound, minlength=len(home) + 1) for bound in (sight.first, sight.end))
    seen = np.subtract(*changes).cumsum()[:-1]
    work = np.minimum(seen, left + 1) if is_tree else seen
    shares = []
    for queries in _equal_parts(work, home, ranks):
        if in_line:
            keys, packing = _as_documents(queries, sight, left, seen if is_tree else None)
        else:
            keys, packing = _as_spans(queries, sight)
        shares.append(Share(queries, keys, packing, in_line, int(work[queries].sum())))
    return shares


def _sight_of(documents: Documents, left: int, right: int) -> _Sight:
    length = documents.k_length
    starts = documents.row * documents.k_len + documents.k_start
    tokens = np.repeat(starts - (length.cumsum() - length), length) + np.arange(length.sum())
    start, end = np.zeros((2, documents.batch * documents.k_len), np.int64)  # nothing sees padding
    start[tokens], end[tokens] = np.repeat(starts, length), np.repeat(starts + length, length)
    places = np.arange(len(start))
    first, end = np.maximum(start, places - right), np.minimum(end, places + left + 1)
    if documents.spans is not None:
        row_start = np.arange(documents.batch)[:, None] * documents.k_len
        first = np.maximum(first, (row_start + documents.spans.first).ravel())
        end = np.minimum(end, (row_start + documents.spans.end).ravel())
    return _Sight(start, np.minimum(first, end), end)


def _equal_parts(work: Integers, home: Integers, ranks: int) -> list[Integers]:
    """Cut the queries that see anything into parts of equal size and work, in few places.

    Put them on a circle. The stretches of one part's size have the right work on average, and neighbouring
    ones differ little, so one of them has it. Take that out, close the circle, and go on.
    """
    queries = np.flatnonzero(work)
    size = max(1, len(queries) // (ranks * _BLOCKS_PER_RANK))
    starts = np.arange(0, len(queries), size)
    block_work, block_home = np.add.reduceat(work[queries], starts), home[queries[starts]]
    rank_of_block, circle = np.full(len(starts), ranks - 1), np.arange(len(starts))
    for rank in range(ranks - 1):
        if not (count := round(len(circle) / (ranks - rank))):
            continue
        wanted = block_work[circle].sum() / (ranks - rank)
        miss = np.abs(_stretch_sums(block_work[circle], count) - wanted)
        is_good = miss <= max(miss.min(), _TOLERANCE * wanted)
        at_home = _stretch_sums(block_home[circle] == rank, count)
        taken = (np.argmax(np.where(is_good, at_home, -1)) + np.arange(count)) % len(circle)
        rank_of_block[circle[taken]] = rank
        circle = np.delete(circle, taken)
    rank_of_query = np.repeat(rank_of_block, size)[: len(queries)]
    return [queries[rank_of_query == rank] for rank in range(ranks)]


def _stretch_sums(circle: NDArray[np.generic], count: int) -> Integers:
    sums = np.concatenate([[0], circle, circle[: count - 1]]).cumsum()
    return sums[count:] - sums[:-count]


def _as_documents(
    queries: Integers, sight: _Sight, left: int, depths: Integers | None
) -> tuple[Integers, Packing]:
    """Each run of queries as a causal document whose keys start earlier. Trees bring their `depths`."""
    continues = (np.diff(queries) == 1) & (np.diff(sight.start[queries]) == 0)
    if depths is not None:
        continues &= np.diff(depths[queries]) == 1
    runs = np.split(queries, np.flatnonzero(~continues) + 1) if len(queries) else []
    keys = []
    for run in runs:
        first, start = run[0], sight.start[run[0]]
        if depths is None:
            keys.append(np.arange(max(start, first - left), run[-1] + 1))
        else:
            ancestors = start + np.flatnonzero(sight.end[start:first] > first)
            keys.append(np.concatenate([ancestors[max(len(ancestors) - left, 0) :], run]))
    packing = Packing.from_lengths([len(run) for run in runs], [len(own) for own in keys])
    return np.concatenate([queries[:0], *keys]), packing


def _as_spans(queries: Integers, sight: _Sight) -> tuple[Integers, Packing]:
    before = np.bincount(queries + 1, minlength=len(sight.end) + 1).cumsum()  # of this rank's queries
    first, end = before[sight.first], before[sight.end]
    keys = np.flatnonzero(first < end)
    return keys, Packing.from_spans(first[keys], end[keys])
