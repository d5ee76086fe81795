"""Tensors that stand for Python objects.

A compiled graph takes only tensors and numbers. A handle is a one-element CPU tensor, so a graph that is
given another packing or layout sees new data of the same shape, and is not compiled again.
"""

from collections import deque
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor


class _Cell(np.ndarray):
    """The memory of a handle. It owns the object, which so lives as long as a graph keeps the handle."""

    target: Any


_serial_numbers = count()
_cells: WeakValueDictionary[int, _Cell] = WeakValueDictionary()
# Hooks that offload saved tensors keep a copy of a handle, which owns nothing.
_recently_used: deque[_Cell] = deque(maxlen=512)


def make_handle(target: object) -> Tensor:
    serial = next(_serial_numbers)
    cell = _cells[serial] = _Cell(1, np.int64)
    cell[0], cell.target = serial, target
    with torch.inference_mode(False):
        return torch.from_numpy(cell)


def resolve(handle: Tensor, keep: bool = False) -> Any:
    """The object. With `keep`, it outlives its handle until many others have been used."""
    cell = _cells.get(int(handle))
    if cell is None:
        raise RuntimeError("a compiled call's Packing or BlockLayout is gone: keep it until after backward")
    if keep:
        _recently_used.append(cell)
    return cell.target
