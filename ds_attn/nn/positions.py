"""What all layers derive from a micro-batch's `position_ids`.

Reading the positions waits for the device, so it is done once, for all layers and recomputation.
"""

import functools
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ds_attn.nn.rotary import Rotary
from ds_attn.ops import Packing, shared_packing
from ds_attn.ops.memo import remembered
from ds_attn.parallel.collectives import gather_objects, rank_in

_HOST_COPY = "host copy"


@dataclass(frozen=True, eq=False)
class Positions:
    own: Tensor  # [batch or 1, seq]: of the tokens that this rank holds, on the layers' device
    whole: Tensor  # of the whole sequence
    lengths: list[int]  # of each sequence-parallel rank's slice
    packing: Packing | None

    def rotary_tables(self, rotary: Rotary, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Cosines and sines, `[batch or 1, seq, pairs]`."""
        build = _recent_tables if _may_cache(self.own) else _tables
        return build(self, rotary, head_dim, dtype)


def _may_cache(tensor: Tensor) -> bool:
    """A graph must make its own tensors: it would go on reading a cached one after that was dropped."""
    return not (
        torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _tables(positions: Positions, rotary: Rotary, head_dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    length = int(positions.whole.max()) + 1 if rotary.depends_on_length and positions.whole.numel() else 0
    frequencies, gain = rotary.frequencies(head_dim, length, positions.own.device)
    angles = positions.own.unsqueeze(-1) * frequencies.to(dtype)
    return (angles.cos(), angles.sin()) if gain == 1 else (angles.cos() * gain, angles.sin() * gain)


# Training may use what an evaluation left here, so these are never inference tensors.
_recent_tables = functools.lru_cache(maxsize=4)(torch.inference_mode(False)(_tables))


def positions_of(
    position_ids: Tensor | None, hidden: Tensor, group: ProcessGroup | None, branches: bool
) -> Positions:
    """`group` is the sequence-parallel group, whose ranks hold consecutive slices."""
    (batch, length), device = hidden.shape[:2], hidden.device
    if position_ids is None:
        lengths, rank = gather_objects(length, group), rank_in(group)
        build = _recently_counted if _may_cache(hidden) else _counted
        return build(tuple(lengths), rank, device)
    _check("position_ids", position_ids, batch, length)
    read = functools.partial(_read, position_ids, device, group, branches)
    if torch.compiler.is_compiling():
        return read()
    return remembered((Positions, device, group, branches), (position_ids,), read)


def packing_of_spans(first: Tensor, end: Tensor, hidden: Tensor, group: ProcessGroup | None) -> Packing:
    """The spans of the whole rows, from those of this rank's keys."""
    for name, bound in (("first", first), ("end", end)):
        _check(f"the spans' {name}", bound, *hidden.shape[:2])
    if group is None and torch.compiler.is_compiling():
        return shared_packing("spans", first, end)

    def read() -> Packing:
        return Packing.from_spans(*(torch.cat(_slices(bound, group), -1) for bound in (first, end)))

    return remembered((Packing, group), (first, end), read)


def _check(name: str, integers: Tensor, batch: int, length: int) -> None:
    if not isinstance(integers, Tensor):
        raise TypeError(f"{name} must be an integer tensor, not {type(integers).__name__}")
    if integers.is_floating_point() or integers.dtype == torch.bool:
        raise TypeError(
            f"{name} must be an integer tensor, not {integers.dtype}. "
            "Between pipeline layers the order is (hidden, position_ids, *extras)."
        )
    if tuple(integers.shape) not in ((batch, length), (1, length), (length,)):
        raise ValueError(f"{name} must have hidden's shape, [{batch}, {length}], not {list(integers.shape)}")


def keep_host_copy(on_device: Tensor, on_host: Tensor) -> None:
    """Spare the layers their wait for the device, should this tensor be the positions or spans."""
    _host_copies(on_device)[:] = [on_host]


def host_copy_of(on_device: Tensor) -> Tensor | None:
    """The copy that was kept or that a layer has made, unless the tensor has changed since."""
    return next(iter(_host_copies(on_device)), None)


def _host_copies(on_device: Tensor) -> list[Tensor]:
    return remembered(_HOST_COPY, (on_device,), list)


def _slices(own: Tensor, group: ProcessGroup | None) -> list[Tensor]:
    """Each sequence rank's, on the host."""
    if (on_host := host_copy_of(own)) is None:
        keep_host_copy(own, on_host := own.to("cpu", copy=True))
    return gather_objects(on_host, group)


def _read(
    position_ids: Tensor, device: torch.device, group: ProcessGroup | None, branches: bool
) -> Positions:
    own = torch.atleast_2d(position_ids).to(device, copy=True)  # a view would keep its own entry alive
    if group is None and torch.compiler.is_compiling():
        packing = shared_packing("branches" if branches else "position_ids", position_ids)
        return Positions(own, own, [own.shape[1]], packing)
    slices = _slices(position_ids, group)
    whole = torch.cat(slices, dim=-1)
    _warn_if_mask(whole.numpy())
    return Positions(
        own, whole, [part.shape[-1] for part in slices], Packing.from_position_ids(whole, branches)
    )


def _warn_if_mask(positions: np.ndarray) -> None:
    """Other pipelines send `(hidden, attention_mask)`, and an integer mask is valid as positions too."""
    if positions.size and positions.max() == 1 and (positions[..., 1:] + positions[..., :-1] == 2).any():
        warnings.warn(
            "position_ids looks like an attention mask, which makes nearly every token a document of its "
            "own. For a mask's positions, pass (mask.cumsum(-1) - 1).masked_fill(mask == 0, -1).",
            stacklevel=1,
        )


def _counted(lengths: tuple[int, ...], rank: int, device: torch.device) -> Positions:
    whole = torch.arange(sum(lengths), device=device).unsqueeze(0)
    return Positions(whole.split(list(lengths), dim=1)[rank], whole, list(lengths), None)


_recently_counted = functools.lru_cache(maxsize=4)(_counted)
