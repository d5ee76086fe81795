"""The steps between matrix products: kernels on a GPU, most of them Liger's, and else plain PyTorch."""

import functools
import importlib
import logging
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ds_attn.backends.cards import runs_kernels

IGNORED_LABEL = -100
WIDEST_ROW = 2**15  # our kernels hold a hidden state, or all heads of a token, at once
_WIDEST_GATE = 2**16  # Liger holds a row in one block
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@functools.cache
def load_liger() -> ModuleType | None:
    try:
        return importlib.import_module("ds_attn.nn.liger")
    except ImportError as error:
        logging.getLogger("ds_attn").warning(
            "Rotary, MLP and loss run unfused; install liger-kernel 0.8.7 to fuse them (%s).", error
        )
        return None


def _is_worth_a_kernel(tensor: Tensor) -> bool:
    # Under torch.compile the plain code is fused anyway.
    return not torch.compiler.is_compiling() and tensor.numel() > 0 and tensor.dtype != torch.float64


def _liger_for(tensor: Tensor) -> ModuleType | None:
    return load_liger() if tensor.is_cuda and _is_worth_a_kernel(tensor) else None


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """With `zero_centered` the gain is 1 + weight. The plain code rounds where Llama or Gemma does."""
    fits = weight.shape == hidden.shape[-1:] and len(weight) <= WIDEST_ROW
    if fits and _is_worth_a_kernel(hidden) and runs_kernels(hidden):
        from ds_attn.nn.fast.norm import Norm  # it needs Triton

        return Norm.apply(hidden.contiguous(), weight.contiguous(), eps, float(zero_centered))
    wide = hidden.to(at_least_float32(hidden.dtype))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if zero_centered:
        return (normed * (1 + weight.to(wide.dtype))).to(hidden.dtype)
    return (weight * normed.to(hidden.dtype)).to(hidden.dtype)


def gated(gate_and_up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, from the two halves of the last axis."""
    fits = activation == "silu" and gate_and_up.shape[-1] <= 2 * _WIDEST_GATE
    if fits and (liger := _liger_for(gate_and_up)):
        return liger.swiglu(gate_and_up)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up  # type: ignore[operator]


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `[batch, seq, heads, dim]` by `[batch or 1, seq, pairs]` angles. Entry i goes with i + pairs."""
    pairs = cos.shape[-1]
    if liger := _liger_for(q):
        return liger.rotate(q, k, cos, sin)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)

    def turn(heads: Tensor) -> Tensor:
        x, y, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([(x * cos - y * sin).to(heads.dtype), (y * cos + x * sin).to(heads.dtype), rest], -1)

    return turn(q), turn(k)


def cross_entropy_(logits: Tensor, labels: Tensor, softcap: float | None, with_gradient: bool) -> Tensor:
    """Each row's loss. `with_gradient` overwrites `logits` with the gradient of the losses' sum.

    Both tensors are contiguous, and every label is in range or `IGNORED_LABEL`.
    """
    if liger := _liger_for(logits):
        return liger.cross_entropy_(logits, labels, IGNORED_LABEL, softcap, with_gradient)
    scores = capped(logits.to(at_least_float32(logits.dtype)), softcap)
    log_probabilities = scores.log_softmax(-1)
    losses = F.nll_loss(log_probabilities, labels, ignore_index=IGNORED_LABEL, reduction="none")
    if with_gradient:
        gradient = log_probabilities.exp_()
        gradient[torch.arange(len(labels), device=labels.device), labels.clamp(min=0)] -= 1
        if softcap is not None:
            gradient *= 1 - (scores / softcap).square()
        logits.copy_(gradient.masked_fill_((labels == IGNORED_LABEL).unsqueeze(1), 0))
    return losses


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else torch.tanh(logits / softcap) * softcap


def scale_(matrix: Tensor, factor: Tensor) -> Tensor:
    """Multiply a contiguous matrix by a one-element tensor, without rounding that to the matrix's dtype."""
    if liger := _liger_for(matrix):
        return liger.scale_(matrix, factor)
    return matrix.mul_(factor.reshape(1, 1))
