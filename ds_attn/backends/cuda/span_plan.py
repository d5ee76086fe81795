"""Sums up spans for the kernels: for runs of keys, and for each tile. All of it is linear in the tokens."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.cuda.tiles import BEGIN, DOCUMENT, END, Geometry
from ds_attn.backends.cuda.variants import WARP_ROWS
from ds_attn.backends.interface import Documents, KeySpans, Options
from ds_attn.backends.spans import reach_of_tiles

KEY_TABLES = {"spans", "positions"}
_NEVER = 2**30  # where a span that is empty begins; it ends at zero
_OVERHANG = 256  # more tokens than a tile or a step has


class Reaches(NamedTuple):
    """The fields of a `Reach` for each run of keys. Each document's keys are cut into runs of one width."""

    document: NDArray[np.int64]
    firsts: NDArray[np.int64]  # each document's first run
    some_first: NDArray[np.int64]
    some_end: NDArray[np.int64]
    all_first: NDArray[np.int64]
    all_end: NDArray[np.int64]

    @property
    def widths(self) -> NDArray[np.int64]:
        return np.maximum(self.some_end - self.some_first, 0)

    def table(self) -> NDArray[np.int32]:
        table = np.zeros((len(self.document) + _OVERHANG // WARP_ROWS, 4), np.int32)
        table.T[:, : len(self.document)] = self[2:]
        return table


def reaches(documents: Documents, options: Options, width: int = WARP_ROWS) -> Reaches:
    """`width` is a multiple of a warp's rows."""

    def join() -> Reaches:
        fine = reaches(documents, options)
        document, firsts, begin = _runs(documents, width)
        starts = fine.firsts[document] + begin // WARP_ROWS
        joins = np.minimum, np.maximum, np.maximum, np.minimum
        return Reaches(
            document, firsts, *(f.reduceat(x, starts) for f, x in zip(joins, fine[2:], strict=True))
        )

    build = join if width > WARP_ROWS else lambda: _reaches_of_warps(documents, options)
    return documents.plan(("reaches", options.left, options.right, width), build)


def span_ranges(
    documents: Documents, options: Options, tiles: NDArray[np.int32], geometry: Geometry
) -> NDArray[np.int32]:
    """A `SpanRange` for each tile. Each document's tiles must be in their order."""
    find = _ranges_of_keys if geometry.rows_are_keys else _ranges_of_queries
    return np.array(find(documents, options, tiles, geometry), np.int32).T.copy()


def key_tables(spans: KeySpans, with_positions: bool) -> dict[str, NDArray[np.int32]]:
    """The fields of `Schedule` that hold a value for each key."""
    table = np.zeros((spans.first.size + _OVERHANG, 2), np.int32)
    table[:-_OVERHANG, 0], table[:-_OVERHANG, 1] = spans.first.ravel(), spans.end.ravel()
    if with_positions and spans.positions is not None:
        return {"spans": table, "positions": np.pad(spans.positions.ravel(), (0, _OVERHANG))}
    return {"spans": table}


def is_trees(documents: Documents) -> bool:
    return documents.spans is not None and documents.spans.positions is not None


def _runs(documents: Documents, width: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The document of each run, the first run of each document, and the first key of each run."""
    counts = (documents.k_length + (width - 1)) // width
    firsts = counts.cumsum() - counts
    document = np.arange(len(counts)).repeat(counts)
    return document, firsts, (np.arange(len(document)) - firsts[document]) * width


def _reaches_of_warps(documents: Documents, options: Options) -> Reaches:
    document, firsts, begin = _runs(documents, WARP_ROWS)
    q_start, queries = documents.q_start[document], documents.q_length[document]
    k_start, keys = documents.k_start[document], documents.k_length[document]
    end = np.minimum(begin + WARP_ROWS, keys)
    found = reach_of_tiles(documents, options.left, documents.row[document], k_start + begin, k_start + end)
    some_first, some_end, all_first, all_end = (bound - q_start for bound in found)

    left, right = options.finite_sides(documents)
    diagonal = queries - keys
    some_first = np.maximum(np.maximum(some_first, begin + diagonal - right), 0)
    some_end = np.minimum(some_end, queries)
    if is_trees(documents):
        all_first[:] = 0  # the band hides earlier queries already
        # The window counts positions, and an ancestor is no farther in those than it is in the row.
        all_end = np.minimum(all_end, begin + left + 1)
    else:
        some_end = np.minimum(some_end, end + diagonal + left)
    is_unseen = some_first >= some_end
    some_first[is_unseen], some_end[is_unseen] = _NEVER, 0
    return Reaches(document, firsts, some_first, some_end, all_first, all_end)


def _ranges_of_keys(
    documents: Documents, options: Options, tiles: NDArray[np.int32], geometry: Geometry
) -> tuple[NDArray, ...]:
    document, begin = tiles[:, DOCUMENT], tiles[:, BEGIN]
    of_tiles = reaches(documents, options, geometry.tile_tokens)
    run = of_tiles.firsts[document] + begin // geometry.tile_tokens
    end, width = of_tiles.some_end[run], of_tiles.widths[run]
    first_reach = reaches(documents, options).firsts[document] + begin // WARP_ROWS
    return first_reach, end - width, end, -(-width // geometry.step)


def _ranges_of_queries(
    documents: Documents, options: Options, tiles: NDArray[np.int32], geometry: Geometry
) -> tuple[NDArray, ...]:
    """A tile takes the steps whose `some` overlaps its rows, as csrc/attention/walk.cuh finds them."""
    steps, document = reaches(documents, options, geometry.step), tiles[:, DOCUMENT]
    # With all documents' queries on one line, each step is seen by a stretch of neighbouring tiles.
    origin = documents.q_length.cumsum() - documents.q_length
    order = document.argsort(kind="stable")
    begins, ends = ((origin[document] + tiles[:, field])[order] for field in (BEGIN, END))
    seen = np.flatnonzero(steps.some_end)
    step_origin = origin[steps.document[seen]]
    first_tile = ends.searchsorted(step_origin + steps.some_first[seen], "right")
    end_tile = begins.searchsorted(step_origin + steps.some_end[seen])

    changes = np.bincount(first_tile, minlength=len(tiles) + 1) - np.bincount(
        end_tile, minlength=len(tiles) + 1
    )
    last = np.zeros(len(tiles), np.int64)
    np.maximum.at(last, first_tile, seen)
    counts, last[order] = np.empty_like(last), np.maximum.accumulate(last)
    counts[order] = changes.cumsum()[:-1]
    first_reach = steps.firsts[document]
    return first_reach, np.zeros_like(last), (last + 1 - first_reach) * geometry.step, counts
