"""Portable GPU kernels in Triton: every option, `bias` and fp32 included.

Triton itself is imported at the first call. With `TRITON_INTERPRET=1` the same kernels run on CPU tensors.

Start at `launch.py`. It takes tile sizes from `tiles.py` and work lists from `plan.py`, and launches
`forward_kernel.py` and `backward_kernels.py`. Those share `walk.py`, `scores.py` and `memory.py`. In a
kernel, `Capitalised` arguments point to memory, `UPPER_CASE` ones are known when it compiles, and `group` is
the number of query heads that share a KV head.
"""

import os
from functools import cache

import torch
from torch import Tensor

from ds_attn.backends.interface import Documents, Gradients, Inputs, Options

_MAX_HEAD_DIM = 512
_MAX_LENGTH = 2**30  # Positions, and their differences, are 32-bit.


def refusal(inputs: Inputs, options: Options) -> str | None:
    q = inputs.q
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"dtype {q.dtype} needs backend='reference'; Triton takes bfloat16, float16 and float32"
    if (dim := max(q.shape[-1], inputs.v.shape[-1])) > _MAX_HEAD_DIM:
        return f"head size {dim} needs backend='reference'; Triton takes up to {_MAX_HEAD_DIM}"
    if max(q.shape[-3], inputs.k.shape[-3]) > _MAX_LENGTH:
        return "a row of more than 2**30 tokens needs backend='reference', or a split into several rows"
    if (not_here := _device_refusal(q.device)) is not None:
        return not_here
    if q.dtype == torch.float32 and dim > 256:
        from ds_attn.backends.triton.tiles import card_of, fits_wide_fp32

        if not fits_wide_fp32(card_of(q.device)):
            return f"head size {dim} in float32 needs more shared memory than this card has: use bfloat16"
    return None


@cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return f"compute capability {major}.{minor} needs backend='reference'; Triton takes 8.0 and later"
        return None
    if device.type == "cpu" and "TRITON_INTERPRET" in os.environ:
        from ds_attn.backends.triton.memory import INTERPRETED

        if INTERPRETED:
            return None
    return (
        f"device {device.type!r} needs backend='reference'; Triton takes CUDA tensors, "
        "or CPU tensors if TRITON_INTERPRET=1 is set before it is imported"
    )


def forward(inputs: Inputs, documents: Documents, options: Options) -> tuple[Tensor, Tensor]:
    from ds_attn.backends.triton import launch

    return launch.forward(inputs, documents, options)


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    from ds_attn.backends.triton import launch

    return launch.backward(inputs, documents, options, out, lse, dout, dlse)
