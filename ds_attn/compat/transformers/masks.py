"""Turns the mask that a Transformers model asks for into a description of it, linear in the length."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils import logging

from ds_attn.compat.transformers.documents import counts_tokens, given, restarts, spans_of
from ds_attn.compat.transformers.rules import Rule, read_rule
from ds_attn.ops import Packing

_logger = logging.get_logger(__name__)
_NEEDS_A_TENSOR = (
    'this model works on its mask itself, so it needs attn_implementation="eager", not "ds_attn"'
)
_EVERYTHING = slice(None), slice(0, None)
_FRAMES_TO_CALLER = 5  # ours, and the wrapper that keeps torch.compile out


class Mask:
    """Passes through a model in place of its 4-D mask, once for all layers of a kind.

    It is no dataclass, because FSDP would hand each layer a copy.
    """

    def __init__(self, rule: Rule, positions: Any = None) -> None:
        self.rule = rule
        self.positions = positions  # some models do not pass them on to their attention
        self.spans: Packing | None = None  # for chunks and blocks; they hold documents and padding too
        self.starts: Tensor | None = None  # with spans: where documents start, but for each row's first
        self.keys: int | None = None  # how many the layers must bring
        self.filled_keys: int | None = None  # fewer, in a static cache
        self.padding_mask: Tensor | None = None  # [batch, filled keys], if the caller gave one
        self.real: Tensor | None = None  # the same, if there is padding
        self.padding: Packing | None = None  # the same, if no padding lies between tokens
        self.holes: Tensor | None = None  # otherwise a [batch, 1, 1, filled keys] bias
        self.layers_seen: set[int] = set()

    # With a static cache, `generate` makes the mask ahead and treats it as a 4-D tensor.
    ndim = 4

    def contiguous(self) -> "Mask":
        return self

    def __getitem__(self, index: Any) -> "Mask":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(part is ... or (isinstance(part, slice) and part in _EVERYTHING) for part in parts):
            raise TypeError(_NEEDS_A_TENSOR)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NEEDS_A_TENSOR)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise TypeError(_NEEDS_A_TENSOR)


# Once a forward pass and ahead of the layers, which compile without a break.
@torch.compiler.disable(reason="ds_attn reads the model's mask on the host")
def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    **others: Any,
) -> Mask | Tensor | None:
    """Transformers' mask interface. `attention_mask` is the 2-D padding mask, from the first token on."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    rule, positions = read_rule(mask_function), _callers_positions()
    if given.positions is not None and rule is not None and rule.blocks is None:
        return Mask(replace(rule, document_numbers=None, left_padding=None))  # it may cross to other stages
    filled = (
        min(int(q_offset) + q_length - kv_offset, kv_length) if rule is None or rule.causal else kv_length
    )
    real = None
    if attention_mask is not None:
        padded = pad(attention_mask, (0, max(kv_offset + filled - attention_mask.shape[1], 0)))
        real = padded[:, kv_offset : kv_offset + filled].bool()
    if q_length != filled or not counts_tokens(positions, batch_size, q_length):
        positions = None
    mask = (
        None if rule is None else _mask_of(rule, positions, real, (batch_size, filled), q_length, kv_offset)
    )
    if mask is not None:
        if mask.rule.causal:
            mask.keys, mask.filled_keys = kv_length, filled
        return mask
    _logger.warning_once("This model's mask pattern reaches ds_attn as a dense bias, which is slower.")
    others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = masking_utils.sdpa_mask(
        batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=int(q_offset),
        kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask, **others,
    )  # fmt: skip
    if positions is None or visible is None:
        return visible
    numbers = pad(restarts(positions, real), (1, 0)).cumsum(1)[:, None]
    return visible & (numbers[..., None] == pad(numbers, (0, kv_length - filled))[..., None, :])


def _callers_positions() -> Any:
    """Transformers gives its mask interface no positions, though the function that calls it has them."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES_TO_CALLER):
        if frame is not None and frame.f_globals is not vars(masking_utils):
            frame = frame.f_back
    is_caller = frame is not None and frame.f_globals is vars(masking_utils)
    return frame.f_locals.get("position_ids") if frame is not None and is_caller else None


def _mask_of(
    rule: Rule,
    positions: Tensor | None,
    real: Tensor | None,
    keys: tuple[int, int],
    q_length: int,
    kv_offset: int,
) -> Mask | None:
    """None if only a dense bias can say it. `keys` is their shape, `[batch, seq]`."""
    needs_spans = rule.chunk_size is not None or rule.blocks is not None
    # Ours line up the last query with the last key, which only a causal mask can arrange by dropping keys.
    if not rule.causal and (needs_spans or (rule.sides is not None and q_length != keys[1])):
        return None
    mask = Mask(rule, positions)
    if real is not None:
        note_padding(mask, real, q_length)
    if not needs_spans:
        return mask
    real = torch.ones(keys, dtype=torch.bool) if real is None else real.cpu()
    if positions is not None:
        real = real & (positions.cpu() >= 0)
    if rule.document_numbers is not None:
        mask.starts = (rule.document_numbers.cpu().diff() != 0) & real[:, 1:]
    else:
        mask.starts = torch.zeros_like(real[:, 1:]) if positions is None else restarts(positions, real)
    mask.spans = spans_of(rule, mask.starts, real, q_length, kv_offset)
    return None if mask.spans is None else mask


def note_padding(mask: Mask, real: Tensor, q_length: int) -> None:
    mask.padding_mask = real = real.bool()
    on_host = real.cpu()
    if on_host.all():
        return
    mask.real = real
    runs = on_host[:, 0] + (on_host[:, 1:] & ~on_host[:, :-1]).sum(1)
    if runs.max() > 1:  # closing the holes would change what a window shows
        mask.holes = as_bias(real[:, None, None])
    elif mask.rule.causal or mask.rule.sides is not None:
        mask.padding = Packing.from_padding_mask(on_host, on_host[:, -q_length:])
    else:  # the queries may be another sequence's
        mask.padding = Packing.from_padding_mask(on_host, on_host.new_ones(len(on_host), q_length))


def as_bias(visible: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(visible == 0, -torch.inf)
