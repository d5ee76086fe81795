"""Turns the mask that a Transformers model asks for into a description of it, linear in the length."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils
from transformers.utils import logging

from ds_attn.ops import Packing
from ds_attn.ops.checks import Window

_logger = logging.get_logger(__name__)
_NEEDS_A_TENSOR = (
    'this model works on its mask itself, so it needs attn_implementation="eager", not "ds_attn"'
)


class Mask:
    """Passes through a model in place of its 4-D mask, once for all layers of a kind.

    It is no dataclass, because FSDP would hand each layer a copy.
    """

    def __init__(self, causal: bool = False, window: Window | None = None) -> None:
        self.causal, self.window = causal, window
        self.document_numbers: Tensor | None = None  # [batch, seq], if Transformers saw a packed batch
        self.keys: int | None = None  # how many the layers must bring
        self.filled_keys: int | None = None  # fewer, in a static cache
        self.real: Tensor | None = None  # [batch, filled keys], if there is padding
        self.padding: Packing | None = None  # the same, if no padding lies between tokens
        self.holes: Tensor | None = None  # otherwise a [batch, 1, 1, filled keys] bias
        self.layers_seen: set[int] = set()

    # With a static cache, `generate` makes the mask ahead and treats it as a 4-D tensor.
    ndim = 4

    def contiguous(self) -> "Mask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NEEDS_A_TENSOR)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise TypeError(_NEEDS_A_TENSOR)


# Once a forward pass and ahead of the layers, which compile without a break.
@torch.compiler.disable(reason="ds_attn reads the model's mask on the host")
def describe_mask(
    *,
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
    mask = Mask()
    understood = _read_rule(mask_function, mask)
    # Ours line up the last query with the last key, which only a causal mask can arrange by dropping keys.
    if not understood or (not mask.causal and mask.window is not None and q_length != kv_length):
        _logger.warning_once("This model's mask pattern reaches ds_attn as a dense bias, which is slower.")
        others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return masking_utils.sdpa_mask(
            q_length=q_length, kv_length=kv_length, q_offset=int(q_offset), kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, **others,
        )  # fmt: skip
    filled = kv_length
    if mask.causal:
        filled = min(int(q_offset) + q_length - kv_offset, kv_length)
        mask.keys, mask.filled_keys = kv_length, filled
    if attention_mask is not None:
        padded = pad(attention_mask, (0, max(kv_offset + filled - attention_mask.shape[1], 0)))
        note_padding(mask, padded[:, kv_offset : kv_offset + filled], q_length)
    return mask


def note_padding(mask: Mask, real: Tensor, q_length: int) -> None:
    real = real.bool()
    on_host = real.cpu()
    if on_host.all():
        return
    mask.real = real
    runs = on_host[:, 0] + (on_host[:, 1:] & ~on_host[:, :-1]).sum(1)
    if runs.max() > 1:  # closing the holes would change what a window shows
        mask.holes = as_bias(real[:, None, None])
    elif mask.causal or mask.window is not None:
        mask.padding = Packing.from_padding_mask(on_host, on_host[:, -q_length:])
    else:  # the queries may be another sequence's
        mask.padding = Packing.from_padding_mask(on_host, on_host.new_ones(len(on_host), q_length))


def as_bias(visible: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(visible == 0, -torch.inf)


def _read_rule(rule: Callable[..., Any], mask: Mask) -> bool:
    """Notes a mask function's meaning in `mask`, or returns False if it is not made of parts that we know.

    Transformers says what it wants only through nested closures, so they are recognised by name.
    """
    if rule is masking_utils.causal_mask_function:
        mask.causal = True
        return True
    if rule is masking_utils.bidirectional_mask_function:
        return True
    if not inspect.isfunction(rule) or rule.__module__ != masking_utils.__name__:
        return False
    maker, values = rule.__qualname__.partition(".")[0], inspect.getclosurevars(rule).nonlocals
    if maker == "and_masks":
        return all(_read_rule(part, mask) for part in values["mask_functions"])
    if maker == "remap_positions_for_packed_sequence":  # within a document, distances stay the same
        return _read_rule(values["mask_function"], mask)
    if maker == "packed_sequence_mask_function" and mask.document_numbers is None:
        mask.document_numbers = values["packed_sequence_mask"]
        return True
    if maker == "sliding_window_bidirectional_overlay" and mask.window is None:
        mask.window = (values["sliding_window"], values["sliding_window"])
        return True
    if maker == "sliding_window_overlay" and mask.window is None:
        mask.window = (values["sliding_window"] - 1, -1)
        return True
    return False
