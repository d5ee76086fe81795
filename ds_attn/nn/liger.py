"""Our calls into liger-kernel. Only `fused` imports this, once it meets a GPU tensor.

The loss's two kernels are launched directly, since Liger's wrappers wait for the device on every call.
"""

import torch
import triton
from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction
from liger_kernel.ops.utils import element_mul_kernel
from torch import Tensor

_UNUSED_CROSS_ENTROPY_OPTIONS = {
    **dict.fromkeys(["weight_ptr", "z_loss_ptr", "token_accuracy_ptr", "predicted_tokens_ptr"]),
    **dict.fromkeys(["token_accuracy_stride", "predicted_tokens_stride"], 0),
    **dict.fromkeys(["n_non_ignore", "sum_non_ignore_weight"], 0),
    **dict.fromkeys(["weight_sum", "lse_square_scale", "label_smoothing"], 0.0),
    **dict.fromkeys(["RETURN_Z_LOSS", "RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS"], False),
    "HAS_WEIGHT": False,
}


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
