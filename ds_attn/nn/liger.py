"""Our calls into liger-kernel. Only `fused` imports this, once it meets a GPU tensor.

Three kernels are launched directly. Liger's wrappers for the loss wait for the device on every call, and
that for the norm's backward pass leaves most of the GPU idle.
"""

from typing import Any

import torch
import triton
from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel
from liger_kernel.ops.rms_norm import LigerRMSNormFunction, _rms_norm_backward_kernel, rms_norm_forward
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
from liger_kernel.ops.utils import element_mul_kernel, torch_to_triton_dtype
from torch import Tensor

WIDEST_ROW = 65536  # the norm and SwiGLU hold a row in one block
_NARROW_ROW = 256  # up to here Liger's norm has a kernel that takes many rows at once
_NORM_PROGRAMS = 512  # each walks its rows one by one, so a multiprocessor needs several
_UNUSED_CROSS_ENTROPY_OPTIONS = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
    **dict.fromkeys(["n_non_ignore", "sum_non_ignore_weight"], 0),
    **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
    "HAS_WEIGHT": False,
}


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, zero_centered: bool) -> Tensor:
    offset, casting = (1.0, "gemma") if zero_centered else (0.0, "llama")
    if hidden.shape[-1] > _NARROW_ROW:
        return _WideRmsNorm.apply(hidden.contiguous(), weight, eps, offset, casting)
    in_place = False  # the incoming gradient may be the residual branch's too
    return LigerRMSNormFunction.apply(hidden, weight, eps, offset, casting, in_place, None)


class _WideRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, offset: float, casting: str) -> Tensor:
        normed, _, inverse_rms, block, warps, mode = rms_norm_forward(
            hidden, weight, eps, offset, casting, None
        )
        ctx.options = {"offset": offset, "casting_mode": mode, "BLOCK_SIZE": block, "num_warps": warps}
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return normed

    @staticmethod
    def backward(ctx: Any, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        rows, columns = len(inverse_rms), hidden.shape[-1]
        rows_per_program = triton.cdiv(rows, _NORM_PROGRAMS)
        programs = triton.cdiv(rows, rows_per_program)
        d_hidden = hidden.new_empty(hidden.shape)
        d_weights = (
            weight.new_empty(programs, columns, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        )
        with torch.cuda.device_of(hidden):
            _rms_norm_backward_kernel[(programs,)](
                dY_ptr=d_normed.contiguous(),
                dX_ptr=d_hidden,
                X_ptr=hidden.contiguous(),
                X_dtype=torch_to_triton_dtype[hidden.dtype],
                W_ptr=weight,
                RSTD_ptr=inverse_rms,
                dW_ptr=d_weights,
                n_rows=rows,
                n_cols=columns,
                rows_per_program=rows_per_program,
                elementwise_affine=True,
                COMPUTE_DW=d_weights is not None,
                **dict.fromkeys(["dY_row_stride", "dX_row_stride", "X_row_stride", "dW_row_stride"], columns),
                **dict.fromkeys(["W_row_stride", "RSTD_row_stride"], 1),
                **ctx.options,
            )
        return d_hidden, None if d_weights is None else d_weights.sum(0).to(weight.dtype), None, None, None


def swiglu(gate_and_up: Tensor) -> Tensor:
    in_place = False  # the stock pipeline engine may run backward more than once
    rows = gate_and_up.flatten(0, -2)  # its backward returns a matrix, whatever it was given
    return LigerFusedGateUpSiLUMulFunction.apply(rows, in_place).view(*gate_and_up.shape[:-1], -1)


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    # Liger's tables have no batch axis, so the batch becomes one long row.
    rows = [heads.flatten(0, 1).unsqueeze(0) for heads in (q, k)]
    tables = [table.expand(len(q), -1, -1).flatten(0, 1) for table in (cos, sin)]
    rotary_dim, seq_dim = 2 * cos.shape[-1], 1
    rotated_q, rotated_k = LigerStridedRopeFunction.apply(*rows, *tables, rotary_dim, seq_dim)
    return rotated_q.view(q.shape), rotated_k.view(k.shape)


def cross_entropy_(
    logits: Tensor, labels: Tensor, ignored_label: int, softcap: float | None, with_gradient: bool
) -> Tensor:
    rows, vocab_size = logits.shape
    losses = torch.zeros(rows, dtype=torch.float32, device=logits.device)
    with torch.cuda.device_of(logits):
        liger_cross_entropy_kernel[(rows,)](
            X_ptr=logits,
            X_stride=logits.stride(0),
            Y_ptr=labels,
            Y_stride=1,
            loss_ptr=losses,
            loss_stride=1,
            n_cols=vocab_size,
            ignore_index=ignored_label,
            reduction="sum",
            softcap=softcap,
            HAS_SOFTCAPPING=softcap is not None,
            HAS_GRADIENTS=with_gradient,
            BLOCK_SIZE=_block_size(vocab_size),
            num_warps=16 if torch.version.hip else 32,
            **_UNUSED_CROSS_ENTROPY_OPTIONS,
        )
    return losses


def scale_(matrix: Tensor, factor: Tensor) -> Tensor:
    rows, columns = matrix.shape
    with torch.cuda.device_of(matrix):
        element_mul_kernel[(rows,)](
            matrix, matrix.stride(0), factor, columns, BLOCK_SIZE=_block_size(columns), num_warps=8
        )
    return matrix


def _block_size(columns: int) -> int:
    return min(32768, triton.next_power_of_2(columns))
