"""Checks each way of describing documents, and turns it into `Contents`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_attn.backends.interface import Integers, KeySpans
from ds_attn.ops.placement import Contents, Runs, Sequences, SpannedRows, refuse_entries
from ds_attn.ops.trees import trees_of

Source = Tensor | NDArray[Any] | Sequence[Any]


def read(kind: str, first: Source, second: Source | None) -> Contents:
    """What the arguments of `Packing.from_<kind>` describe. Without `second`, the keys are the queries."""
    if kind == "spans":
        return _from_spans(*_both_on_host(first, second))
    if kind == "branches":
        positions = _on_host(first)
        return trees_of(_from_position_ids("position_ids", positions), np.atleast_2d(positions))
    reader, first_name, second_name = _READERS[kind]
    if second is None:
        runs = reader(first_name, _on_host(first))
        return Sequences(runs, runs)
    first_array, second_array = _both_on_host(first, second)
    one, other = reader(first_name, first_array), reader(second_name, second_array)
    if len(one.start) != len(other.start):
        raise ValueError(
            f"{first_name} has {len(one.start)} documents, but {second_name} has {len(other.start)}"
        )
    return Sequences(other, one) if kind == "padding_mask" else Sequences(one, other)


def _on_host(source: Source | None) -> NDArray[Any]:
    if not isinstance(source, Tensor):
        return np.asarray(source)
    return (source.float() if source.dtype == torch.bfloat16 else source).numpy(force=True)


def _both_on_host(first: Source, second: Source | None) -> tuple[NDArray[Any], NDArray[Any]]:
    if (
        isinstance(first, Tensor)
        and isinstance(second, Tensor)
        and (first.device, first.dtype) == (second.device, second.dtype)
    ):
        both = _on_host(torch.cat([first.flatten(), second.flatten()]))  # one wait for the device
        return both[: first.numel()].reshape(first.shape), both[first.numel() :].reshape(second.shape)
    return _on_host(first), _on_host(second)


def _check_axes(name: str, array: NDArray[Any], axes: tuple[int, ...]) -> None:
    if array.ndim not in axes:
        raise ValueError(
            f"{name} must be {' or '.join(f'{n}-D' for n in axes)}, got shape {list(array.shape)}"
        )


def _integers(name: str, array: NDArray[Any], axes: tuple[int, ...], least: int) -> Integers:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    _check_axes(name, array, axes)
    array = array.astype(np.int64)
    # The upper limit keeps sums of lengths from wrapping round.
    refuse_entries(name, array, (array < least) | (array >= 2**40), f"it must be from {least} to 2**40")
    return array


def _from_lengths(name: str, array: NDArray[Any]) -> Runs:
    length = _integers(name, array, (1,), 0)
    return Runs(name, np.cumsum(length) - length, length)


def _from_cu_seqlens(name: str, array: NDArray[Any]) -> Runs:
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, got {array.dtype}")
    offsets = _integers(name, array, (1,), 0)
    if not len(offsets):
        raise ValueError(f"{name} is empty, but it must start with 0")
    refuse_entries(name, offsets, offsets[:1] != 0, "it must start with 0")
    steps = np.diff(offsets, prepend=0)
    refuse_entries(name, offsets, steps < 0, "it must not be less than the entry before it")
    return Runs(name, offsets[:-1], steps[1:])


def _from_position_ids(name: str, array: NDArray[Any]) -> Runs:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    _check_axes(name, array, (1, 2))
    positions = np.atleast_2d(array)
    flat, starts_run = positions.ravel(), np.empty(positions.shape, bool)
    np.not_equal(flat[1:], flat[:-1] + 1, out=starts_run.ravel()[1:])
    starts_run[:, :1] = True
    start = starts_run.ravel().nonzero()[0]
    first_position = flat[start]
    length = np.concatenate([start[1:], [len(flat)]]) - start
    if first_position.min(initial=0) < 0:
        refuse_entries(name, array, array < -1, "it must be at least 0, or -1 for padding")
        start, length = start + (first_position < 0), length - (first_position < 0)  # -1 can only start a run
        start, length = start[length > 0], length[length > 0]
    return Runs(name, start, length, (positions.shape[0], positions.shape[1]))


def _from_padding_mask(name: str, array: NDArray[Any]) -> Runs:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold booleans or numbers, got {array.dtype}")
    _check_axes(name, array, (1, 2))
    refuse_entries(name, array, (array != 0) & (array != 1), "it must be 1 for a token or 0 for padding")
    real = np.atleast_2d(array != 0)
    rows, columns = real.shape
    row_start, length = np.arange(rows) * columns, real.sum(1)
    if not real.size:
        return Runs(name, row_start, length, (rows, columns))
    first, end = real.argmax(1), columns - real[:, ::-1].argmax(1)
    if ((end - first == length) | (length == 0)).all():
        return Runs(name, row_start + first, length, (rows, columns))
    tokens_first = row_start[:, None] + np.argsort(~real, axis=1, kind="stable")
    return Runs(name, row_start, length, (rows, columns), tokens_first.ravel())


def _from_spans(first: NDArray[Any], end: NDArray[Any]) -> SpannedRows:
    first, end = _integers("first", first, (1, 2), 0), _integers("end", end, (1, 2), 0)
    try:
        first, end = np.broadcast_arrays(first, end)
    except ValueError:
        raise ValueError(
            f"first and end must cover the same keys, got shapes {list(first.shape)} and {list(end.shape)}"
        ) from None
    refuse_entries("first", first, first > end, "a span must not start after its end")
    refuse_entries("end", end, end >= 2**31, "it must not lie past the row")
    return SpannedRows(KeySpans(first.astype(np.int32, "C"), end.astype(np.int32, "C")))


_READERS: dict[str, tuple[Callable[[str, NDArray[Any]], Runs], str, str]] = {
    "lengths": (_from_lengths, "lengths", "k_lengths"),
    "cu_seqlens": (_from_cu_seqlens, "cu_seqlens", "cu_seqlens_k"),
    "position_ids": (_from_position_ids, "position_ids", ""),
    "padding_mask": (_from_padding_mask, "mask", "query_mask"),
}
