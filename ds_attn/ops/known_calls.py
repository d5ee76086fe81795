"""Calls that were checked before. A model makes the same one in every layer, and checks cost host time."""

from typing import Any

import torch

from ds_attn.ops.arguments import TENSOR_KEYWORDS
from ds_attn.ops.call import CheckedCall

_KEPT = 64

_dense_calls: dict[object, CheckedCall] = {}


def _shelf(packing: Any) -> dict[object, CheckedCall]:
    """The calls with this packing, by signature. They go when the packing does."""
    return _dense_calls if packing is None else packing._contents.calls


def look_up(q: Any, k: Any, v: Any, keywords: dict[str, Any]) -> tuple[object, CheckedCall | None]:
    """The signature of a call that has no other tensors, and the `CheckedCall` if it is known.

    The signature holds every keyword as it was passed, so a new one cannot be missed. Other calls have None.
    """
    if torch._C._is_any_autocast_enabled():
        return None, None
    for name in TENSOR_KEYWORDS:
        if keywords.get(name) is not None:
            return None, None
    settings = keywords.copy()
    packing = settings.pop("packing", None)  # In a signature on its own shelf, it would keep itself alive.
    try:
        tensors = (q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device)
        signature = (tensors, *settings, *settings.values(), torch.are_deterministic_algorithms_enabled())
        return signature, _shelf(packing).get(signature)
    except (AttributeError, TypeError):  # a wrong type or an unhashable list: leave it to the checks
        return None, None


def remember(packing: Any, signature: object, call: CheckedCall) -> None:
    calls = _shelf(packing)
    if len(calls) >= _KEPT:
        calls.clear()
    calls[signature] = call
