"""What a `Packing` holds on the host, and how that falls into tensors of a given shape."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.interface import Documents, Integers, KeySpans, Options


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
    flattened: bool = False  # whether the batch must become one row, since a document crosses rows
    q_order: Integers | None = None  # as `Runs.order`
    k_order: Integers | None = None


@dataclass(frozen=True, eq=False)
class Contents(ABC):
    """What a `Packing` holds."""

    _placements: dict[tuple[int, int, int], Placement] = field(default_factory=dict, init=False, repr=False)
    calls: dict[object, Any] = field(default_factory=dict, init=False, repr=False)  # see known_calls.py

    def place(self, batch: int, q_len: int, k_len: int) -> Placement:
        placement = self._placements.get((batch, q_len, k_len))
        if placement is None:
            placement = self._placements[batch, q_len, k_len] = self._place(batch, q_len, k_len)
        return placement

    @abstractmethod
    def check(self, options: Options) -> None:
        """Raises if these options have no clear meaning here."""

    @abstractmethod
    def _place(self, batch: int, q_len: int, k_len: int) -> Placement: ...


@dataclass(frozen=True, eq=False)
class Sequences(Contents):
    """Documents whose tokens follow one another."""

    queries: Runs
    keys: Runs

    def __str__(self) -> str:
        queries, keys = self.queries.length, self.keys.length
        return f"{len(queries)} documents, {queries.sum()} queries, {keys.sum()} keys"

    def check(self, options: Options) -> None:
        pass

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
        if self.queries is self.keys and q.shape is not None and q.shape[1] == q_len:  # each lies in a row
            row, start = np.divmod(q.start, max(q_len, 1))
            documents = Documents(batch, q_len, k_len, row, start, q.length, start, q.length)
            return Placement(documents, False, q.order, q.order)
        row = np.where(q.length > 0, q.start // max(q_len, 1), k.start // max(k_len, 1))
        row = np.minimum(row, max(batch - 1, 0))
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


@dataclass(frozen=True, eq=False)
class Trees(Sequences):
    """Documents that may fork."""

    spans: KeySpans | None  # shaped as the positions that they were read from; None if nothing forks

    def check(self, options: Options) -> None:
        # Also where nothing forks, so that a run fails at its start and not at its first tree.
        if options.right != 0:
            raise ValueError("branches need causal=True, since a token sees only itself and its ancestors")
        if options.layout is not None:
            raise ValueError("branches cannot be combined with a layout: use a window, or leave one out")

    def _place(self, batch: int, q_len: int, k_len: int) -> Placement:
        placement = super()._place(batch, q_len, k_len)
        if self.spans is None:
            return placement
        shape = placement.documents.batch, placement.documents.k_len
        if self.spans.first.shape[1] == shape[1]:
            spans = _for_every_row(self.spans, shape[0])
        else:
            spans = _cut_into_rows(self.spans, shape)
        return placement._replace(documents=replace(placement.documents, spans=spans))


@dataclass(frozen=True, eq=False)
class SpannedRows(Contents):
    """One document a row, masked by the user's spans."""

    spans: KeySpans  # `[batch, keys]` or `[keys]`, as the user gave them

    def __str__(self) -> str:
        return f"spans of {list(self.spans.first.shape)} keys"

    def check(self, options: Options) -> None:
        if options.layout is not None:
            raise ValueError("spans cannot be combined with a layout: put both into a bias, or leave one out")

    def _place(self, batch: int, q_len: int, k_len: int) -> Placement:
        end = self.spans.end
        if end.shape not in ((k_len,), (1, k_len), (batch, k_len)):
            raise ValueError(f"the spans cover {list(end.shape)} keys, but k has {[batch, k_len]}")
        refuse_entries("end", end, end > q_len, f"a row of q has only {q_len} tokens")
        documents = dense_placement(batch, q_len, k_len).documents
        return Placement(replace(documents, spans=_for_every_row(self.spans, batch)))


def refuse_entries(name: str, array: NDArray[Any], bad: NDArray[np.bool_], reason: str) -> None:
    if bad.any():
        entry = [int(index) for index in np.argwhere(bad)[0]]
        raise ValueError(f"{name}{entry} is {array[tuple(entry)]}, but {reason}")


def _for_every_row(spans: KeySpans, batch: int) -> KeySpans:
    def repeated(array: NDArray[np.int32]) -> NDArray[np.int32]:
        shape = batch, array.shape[-1]
        return array if array.shape == shape else np.broadcast_to(array, shape).copy()

    positions = None if spans.positions is None else repeated(spans.positions)
    return KeySpans(repeated(spans.first), repeated(spans.end), positions)


def _cut_into_rows(trees: KeySpans, shape: tuple[int, int]) -> KeySpans:
    """The spans of the same tokens in rows of another length."""
    assert trees.positions is not None
    size = (trees.end - trees.first).reshape(shape)
    first = np.where(size > 0, np.arange(shape[1], dtype=np.int32), np.int32(0))
    return KeySpans(first, first + size, trees.positions.reshape(shape))


@lru_cache(maxsize=64)
def dense_placement(batch: int, q_len: int, k_len: int) -> Placement:
    zeros = np.zeros(batch, np.int64)
    return Placement(
        Documents(batch, q_len, k_len, np.arange(batch), zeros, zeros + q_len, zeros, zeros + k_len)
    )
