"""Reads trees from their tokens' positions, which are listed depth first."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds_attn.backends.interface import Integers, KeySpans
from ds_attn.ops.placement import Runs, Trees


def trees_of(runs: Runs, positions: NDArray[np.integer]) -> Trees:
    """Joins `runs`, the stretches of `positions` that count up by one, into trees."""
    depth = _depths(runs, positions)
    roots = np.flatnonzero(depth == 0)
    if len(roots) == len(depth):
        return Trees(runs, runs, None)
    trees = Runs(runs.source, runs.start[roots], np.add.reduceat(runs.length, roots), runs.shape)
    return Trees(trees, trees, _subtrees(runs, depth, positions.shape))


def _depths(runs: Runs, positions: NDArray[np.integer]) -> Integers:
    """How many ancestors the first token of each run has."""
    start, length = runs.start, runs.length
    first_position = positions.ravel()[start].astype(np.int64)
    step = first_position.copy()
    step[1:] -= first_position[:-1]
    may_fork = np.zeros(len(start), bool)
    may_fork[1:] = (start[1:] == (start + length)[:-1]) & (step[1:] < length[:-1])  # no padding or jump
    may_fork &= start % max(positions.shape[1], 1) != 0
    # A run that cannot fork steps down further than any tree is deep. Then every root is a new lowest level.
    cliff = -positions.size
    level = np.cumsum(np.where(may_fork, np.maximum(step, cliff), cliff))
    return level - np.minimum.accumulate(level)


def _subtrees(runs: Runs, first_depth: Integers, shape: tuple[int, ...]) -> KeySpans:
    """Each token's span: from itself to the end of its subtree."""
    column = runs.start % shape[1]
    end = _subtree_ends(first_depth, runs.length, (column + runs.length).astype(np.int32))
    if len(end) == shape[0] * shape[1]:  # no padding
        columns = _columns(shape)
        depths = columns + (first_depth - column).astype(np.int32).repeat(runs.length).reshape(shape)
        return KeySpans(columns, end.reshape(shape), depths)
    arrays = _ranges(column, runs.length, np.int32), end, _ranges(first_depth, runs.length, np.int32)
    edges = np.column_stack([runs.start, runs.start + runs.length]).ravel()
    stretches = np.diff(edges, prepend=0, append=shape[0] * shape[1])  # of padding and of tokens, in turns
    is_token = np.repeat(np.arange(len(stretches)) % 2 == 1, stretches)
    padded = np.zeros((3, len(is_token)), np.int32)
    for whole, array in zip(padded, arrays, strict=True):
        whole[is_token] = array
    return KeySpans(*padded.reshape(3, *shape))


@lru_cache(maxsize=4)
def _columns(shape: tuple[int, ...]) -> NDArray[np.int32]:
    return np.tile(np.arange(shape[1], dtype=np.int32), (shape[0], 1))


def _subtree_ends(first_depth: Integers, length: Integers, run_end: NDArray[np.int32]) -> NDArray[np.int32]:
    """For each token of these runs, the end of the last run in its subtree.

    A run opens one subtree a token. At its end, all close that are at least as deep as the next run starts.
    Subtrees of one depth do not overlap, so sorting both kinds of event by depth pairs them up. Depths
    between which no run starts or ends behave alike, and are taken together as one band.
    """
    depths = np.array([first_depth, first_depth + length])
    edges = np.bincount(depths.ravel()).nonzero()[0]
    first_band, end_band = edges.searchsorted(depths)
    next_band = np.concatenate([first_band[1:], [0]])
    narrow = np.min_scalar_type(len(edges))  # NumPy sorts up to 16 bits by radix
    opened = _ranges(first_band, end_band - first_band, narrow)
    closed = _ranges(next_band, end_band - next_band, narrow)
    end = np.repeat(run_end, end_band - next_band)
    end[opened.argsort(kind="stable")] = end[closed.argsort(kind="stable")]
    return end.repeat((edges[1:] - edges[:-1])[opened])


def _ranges(start: Integers, length: Integers, dtype: DTypeLike) -> NDArray[Any]:
    """`range(start[n], start[n] + length[n])` for each `n`, joined. Only the result must fit the dtype."""
    joined = (start - (length.cumsum() - length)).astype(dtype).repeat(length)
    return np.add(joined, np.arange(len(joined), dtype=np.uint32), out=joined, dtype=dtype, casting="unsafe")
