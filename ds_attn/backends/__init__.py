"""Implementations of attention behind one interface, and the choice among them."""

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from ds_attn.backends.interface import Backend, Inputs, Options

NAMES = ("cuda", "triton", "reference")  # fastest first

_logger = logging.getLogger("ds_attn")


@cache
def load(name: str) -> Backend:
    return cast(Backend, import_module(f"{__name__}.{name}"))


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _refusal(name: str, inputs: Inputs, options: Options) -> str | None:
    if name == "triton" and not _has_triton():
        return "the triton package is not installed"
    return load(name).refusal(inputs, options)


def choose(requested: str, inputs: Inputs, options: Options) -> tuple[str, str]:
    """The name of the backend for this call, and the reason. A named backend that cannot do it raises."""
    if requested != "auto":
        if (refusal := _refusal(requested, inputs, options)) is not None:
            raise ValueError(
                f'backend="{requested}" cannot do this call: {refusal} (backend="auto" takes one that can)'
            )
        return requested, "it was asked for by name"
    if not inputs.q.is_cuda:
        return "reference", f"the tensors are on {inputs.q.device}, and the kernels need a GPU"
    if (not_cuda := _refusal("cuda", inputs, options)) is None:
        return "cuda", "the Hopper kernels can do this call"
    if (not_triton := _refusal("triton", inputs, options)) is None:
        return "triton", not_cuda
    return "reference", f"{not_cuda}; {not_triton}"


def select(requested: str, inputs: Inputs, options: Options) -> Backend:
    """The backend that runs this call."""
    name, reason = choose(requested, inputs, options)
    if name != "cuda" and requested == "auto" and inputs.q.is_cuda:
        _report_slow_path(inputs.q.device, name, reason)
    return load(name)


@cache  # once for each reason
def _report_slow_path(device: torch.device, name: str, reason: str) -> None:
    is_hopper = torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)
    if is_hopper or name == "reference":
        _logger.warning("ds_attn is using the slower %s backend: %s", name, reason)
