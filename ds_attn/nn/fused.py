"""The steps between matrix products: Liger's kernels on a GPU, plain PyTorch elsewhere or without Liger."""

import functools
import importlib
import logging
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED_LABEL = -100
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
_WIDEST_ROW = 65536  # Liger's norm and SwiGLU hold a row in one block
_LIGER_NAMES = {
    "LigerRMSNormFunction": "rms_norm",
    "LigerFusedGateUpSiLUMulFunction": "swiglu",
    "LigerStridedRopeFunction": "rope",
    # Liger's wrappers around these two kernels wait for the device on every call.
    "liger_cross_entropy_kernel": "cross_entropy",
    "element_mul_kernel": "utils",
}


@functools.cache
def load_liger() -> SimpleNamespace | None:
    try:
        return SimpleNamespace(
            **{
                name: getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name)
                for name, module in _LIGER_NAMES.items()
            }
        )
    except (ImportError, AttributeError) as error:
        logging.getLogger("ds_attn").warning(
            "Norms, rotary, MLP and loss run unfused; install liger-kernel>=0.8.7 to fuse them (%s).", error
        )
        return None


def _liger_for(tensor: Tensor) -> SimpleNamespace | None:
    return load_liger() if tensor.is_cuda and tensor.numel() and tensor.dtype != torch.float64 else None


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    """Round where Llama does, or with `zero_centered` (a gain of 1 + weight) where Gemma does."""
    if (liger := _liger_for(hidden)) and hidden.shape[-1] <= _WIDEST_ROW:
        offset, casting = (1.0, "gemma") if zero_centered else (0.0, "llama")
        in_place = False  # the incoming gradient may be the residual branch's too
        return liger.LigerRMSNormFunction.apply(hidden, weight, eps, offset, casting, in_place, None)
    wide = hidden.to(at_least_float32(hidden.dtype))
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if zero_centered:
        return (normed * (1 + weight.to(wide.dtype))).to(hidden.dtype)
    return (weight * normed.to(hidden.dtype)).to(hidden.dtype)


def gated(gate_and_up: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up`, from the two halves of the last axis."""
    if (
        activation == "silu"
        and (liger := _liger_for(gate_and_up))
        and gate_and_up.shape[-1] <= 2 * _WIDEST_ROW
    ):
        in_place = False  # the stock pipeline engine may run backward more than once
        rows = gate_and_up.flatten(0, -2)  # its backward returns a matrix, whatever it was given
        return liger.LigerFusedGateUpSiLUMulFunction.apply(rows, in_place).view(*gate_and_up.shape[:-1], -1)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up  # type: ignore[operator]


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate `[batch, seq, heads, dim]` by `[batch or 1, seq, pairs]` angles. Entry i goes with i + pairs."""
    pairs = cos.shape[-1]
    if liger := _liger_for(q):
        # Liger's tables have no batch axis, so the batch becomes one long row.
        rotated_q, rotated_k = liger.LigerStridedRopeFunction.apply(
            q.flatten(0, 1).unsqueeze(0),
            k.flatten(0, 1).unsqueeze(0),
            cos.expand(len(q), -1, -1).flatten(0, 1),
            sin.expand(len(q), -1, -1).flatten(0, 1),
            2 * pairs,
            1,
        )
        return rotated_q.view(q.shape), rotated_k.view(k.shape)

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
        return _liger_cross_entropy_(liger, logits, labels, softcap, with_gradient)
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


def _liger_cross_entropy_(
    liger: SimpleNamespace, logits: Tensor, labels: Tensor, softcap: float | None, with_gradient: bool
) -> Tensor:
    rows, vocab_size = logits.shape
    losses = torch.zeros(rows, dtype=torch.float32, device=logits.device)
    with torch.cuda.device_of(logits):
        liger.liger_cross_entropy_kernel[(rows,)](
            X_ptr=logits,
            X_stride=logits.stride(0),
            Y_ptr=labels,
            Y_stride=1,
            loss_ptr=losses,
            loss_stride=1,
            n_cols=vocab_size,
            ignore_index=IGNORED_LABEL,
            reduction="sum",
            softcap=softcap,
            HAS_SOFTCAPPING=softcap is not None,
            HAS_GRADIENTS=with_gradient,
            BLOCK_SIZE=_block_size(vocab_size),
            num_warps=16 if torch.version.hip else 32,
            **_UNUSED_CROSS_ENTROPY_OPTIONS,
        )
    return losses


_UNUSED_CROSS_ENTROPY_OPTIONS = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
    **dict.fromkeys(["n_non_ignore", "sum_non_ignore_weight"], 0),
    **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(
        ["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS", "HAS_WEIGHT"], False
    ),
}


def scale_(matrix: Tensor, factor: Tensor) -> Tensor:
    """Multiply a contiguous matrix by a one-element tensor, without rounding that to the matrix's dtype."""
    if liger := _liger_for(matrix):
        rows, columns = matrix.shape
        with torch.cuda.device_of(matrix):
            liger.element_mul_kernel[(rows,)](
                matrix, matrix.stride(0), factor, columns, BLOCK_SIZE=_block_size(columns), num_warps=8
            )
        return matrix
    return matrix.mul_(factor.reshape(1, 1))


def _block_size(columns: int) -> int:
    return min(32768, 1 << (columns - 1).bit_length())
