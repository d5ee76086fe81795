"""Documents as runs of tokens on the host, and how they fall into tensors of a given shape."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.interface import Documents

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Runs:
    """The queries or the keys of each document, counted through the flattened batch."""

    source: str  # the argument that they were read from, for messages
    start: Integers
    length: Integers
    shape: tuple[int, int] | None = None  # of the source, if it has an entry for each token
    order: Integers | None = None  # if documents have holes: the token that is moved to each place

    def fitted(self, name: str, batch: int, seq: int) -> "Runs":
        """These runs for a tensor of `[batch, seq]` tokens. A source of one row serves every row."""
        if self.shape is None:
            if len(self.start) and self.start[-1] + self.length[-1] > batch * seq:
                end = self.start + self.length
                entry = int(np.argmax(end > batch * seq))
                if self.source.endswith("lengths"):
                    culprit = f"{self.source}[{entry}] = {self.length[entry]} ends at token {end[entry]}"
                else:
                    culprit = f"{self.source}[{entry + 1}] is {end[entry]}"
                raise ValueError(f"{culprit}, past the {batch * seq} tokens of {name}")
            return self
        rows, columns = self.shape
        if self.shape == (batch, seq) or (rows * columns == batch * seq and 1 in (rows, batch)):
            return self
        if self.shape != (1, seq):
            raise ValueError(f"{self.source} covers {[rows, columns]} tokens, but {name} has {[batch, seq]}")
        row_start = np.arange(batch)[:, None] * seq
        order = None if self.order is None else (row_start + self.order).ravel()
        return replace(
            self, start=(row_start + self.start).ravel(), length=np.tile(self.length, batch), order=order
        )


class Placement(NamedTuple):
    """The documents of a call, and how tensors must be rearranged for each to be a run within one row."""

    documents: Documents
    flattened: bool = False
    q_order: Integers | None = None
    k_order: Integers | None = None


@dataclass(frozen=True, eq=False)
class Spans:
    """The contents of a `Packing`."""

    queries: Runs
    keys: Runs
    _placements: dict[tuple[int, int, int], Placement] = field(default_factory=dict, init=False, repr=False)
    calls: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # see known_calls.py

    def place(self, batch: int, q_len: int, k_len: int) -> Placement:
        placement = self._placements.get((batch, q_len, k_len))
        if placement is None:
            placement = self._placements[batch, q_len, k_len] = self._place(batch, q_len, k_len)
        return placement

    def _place(self, batch: int, q_len: int, k_len: int) -> Placement:
        if self.queries is self.keys and q_len != k_len and self.keys.shape is not None:
            raise ValueError(
                f"{self.keys.source} describes both q and k, but their lengths are {q_len} and {k_len}"
            )
        q, k = self.queries.fitted("q", batch, q_len), self.keys.fitted("k", batch, k_len)
        if batch == 1:
            row = np.zeros(len(q.start), np.int64)
            documents = Documents(1, q_len, k_len, row, q.start, q.length, k.start, k.length)
            return Placement(documents, False, q.order, k.order)
        row = np.where(q.length > 0, q.start // max(q_len, 1), k.start // max(k_len, 1))
        row = row.clip(0, max(batch - 1, 0))
        q_start = np.where(q.length > 0, q.start - row * q_len, 0)
        k_start = np.where(k.length > 0, k.start - row * k_len, 0)
        crosses_rows = bool(
            ((q_start + q.length > q_len) | (k_start < 0) | (k_start + k.length > k_len)).any()
        )
        if crosses_rows:
            flat = (1, batch * q_len, batch * k_len, np.zeros_like(row))
            return Placement(Documents(*flat, q.start, q.length, k.start, k.length), True, q.order, k.order)
        documents = Documents(batch, q_len, k_len, row, q_start, q.length, k_start, k.length)
        return Placement(documents, False, q.order, k.order)


@lru_cache(maxsize=64)
def dense_placement(batch: int, q_len: int, k_len: int) -> Placement:
    zeros = np.zeros(batch, np.int64)
    return Placement(
        Documents(batch, q_len, k_len, np.arange(batch), zeros, zeros + q_len, zeros, zeros + k_len)
    )
