"""Rows of a parameter that training never changes."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ds_attn._deepspeed.parameters import Fragment, full_shape, master_fragment

_frozen = WeakIdKeyDictionary()  # parameter -> _Rows
_kept = WeakIdKeyDictionary()  # optimizer -> what to put back after the step that is running


def freeze_rows(param: Tensor, rows: Iterable[int] | Tensor | slice) -> None:
    """Keep these rows of `param` bit-identical through training, weight decay included.

    `rows` is indices, a range, a slice or a boolean mask over the first axis; calls add up. The rows'
    gradient is zero, so it counts in no norm. Call it on every rank that holds the parameter, before or
    after `initialize`, and again in a process that resumes.
    """
    if not isinstance(param, torch.nn.Parameter):
        raise TypeError(f"param must be a torch.nn.Parameter, not {type(param).__name__}")
    shape = full_shape(param)
    if not shape:
        raise ValueError("param is a scalar, so it has no rows")
    mask = _row_mask(rows, shape[0])
    if param not in _frozen:
        _frozen[param] = _Rows(torch.zeros_like(mask))
        # A hook needs a parameter that requires grad, and one that is frozen now may be trained later.
        trainable = param.requires_grad
        param.requires_grad_(True).register_hook(_frozen[param].zero_gradient)
        param.requires_grad_(trainable)
    _frozen[param].add(mask)
    _watch_optimizers()


def are_any_rows_frozen() -> bool:
    return len(_frozen) > 0


class _Rows:
    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.add(mask)

    def add(self, mask: Tensor) -> None:
        self.mask = self.mask | mask
        self.mask_on = functools.cache(self.mask.to)
        self.rows_on = functools.cache(self._rows_on)

    def _rows_on(self, device: torch.device, first: int, last: int) -> Tensor:
        return self.mask[first:last].nonzero().flatten().to(device)

    def zero_gradient(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if len(gradient) != len(self.mask):
            raise RuntimeError(
                f"freeze_rows was given a parameter of {len(self.mask)} rows that now has {len(gradient)}. "
                "Call it after the parameter is resized or split over model ranks."
            )
        mask = self.mask_on(gradient.device).view(-1, *[1] * (gradient.ndim - 1))
        return gradient * ~mask if gradient.is_sparse else gradient.masked_fill(mask, 0)

    def select(self, fragment: Fragment, width: int) -> list[tuple[Tensor, Tensor]]:
        """Matrices that cover the fragment, each with its frozen rows. ZeRO cuts rows at both ends."""
        start, stop = fragment.span.start, fragment.span.stop
        first_whole = min(-(-start // width) * width, stop)
        last_whole = max(stop // width * width, first_whole)
        selected = []
        for begin, end in ((start, first_whole), (first_whole, last_whole), (last_whole, stop)):
            if end > begin:
                matrix = fragment.values[begin - start : end - start].view(-1, min(width, end - begin))
                first = begin // width
                selected.append((matrix, self.rows_on(matrix.device, first, first + len(matrix))))
        return selected


def _row_mask(rows: Iterable[int] | Tensor | slice, count: int) -> Tensor:
    if isinstance(rows, slice):
        rows = range(count)[rows]
    if isinstance(rows, int):
        raise TypeError(
            f"rows must be a collection: [{rows}] for that row, range({rows}) for those before it"
        )
    index = rows.cpu() if isinstance(rows, Tensor) else torch.tensor(list(rows))
    if index.dtype == torch.bool:
        if index.shape != (count,):
            raise ValueError(f"rows is a mask of shape {list(index.shape)}, but param has {count} rows")
        return index
    if index.numel() and (index.is_floating_point() or index.is_complex()):
        raise TypeError(f"rows must hold whole numbers, not {index.dtype}")
    index = index.long()
    if len(outside := index[(index < -count) | (index >= count)]):
        raise ValueError(f"rows holds {int(outside[0])}, but param has {count} rows")
    mask = torch.zeros(count, dtype=torch.bool)
    mask[index] = True
    return mask


@functools.cache
def _watch_optimizers() -> None:
    # These run around the innermost optimizer's step, so before ZeRO hands the new weights round.
    register_optimizer_step_pre_hook(_keep_rows)
    register_optimizer_step_post_hook(_restore_rows)


def _keep_rows(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _frozen:
        return
    stepped = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    identities, storages = set(map(id, stepped)), set(map(_address, stepped))
    selected = []
    for parameter, rows in _frozen.items():
        if id(parameter) in identities:
            selected.append((parameter.detach(), rows.rows_on(parameter.device, 0, len(parameter))))
        elif (fragment := master_fragment(parameter)) is not None and _address(fragment.values) in storages:
            selected += rows.select(fragment, full_shape(parameter)[1:].numel())
    _kept[optimizer] = [(matrix, index, matrix.index_select(0, index)) for matrix, index in selected]


def _address(tensor: Tensor) -> int:
    # Tensor subclasses that wrap others, such as DTensor, have no storage to ask.
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) else -1


def _restore_rows(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for matrix, index, values in _kept.pop(optimizer, ()):
        matrix.index_copy_(0, index, values)
