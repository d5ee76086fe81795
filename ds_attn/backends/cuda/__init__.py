"""The Hopper backend: plans the work, compiles the kernels in csrc/ and launches them."""

from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ds_attn.backends.cuda import compiler, variants
from ds_attn.backends.cuda.compiler import cache_folder
from ds_attn.backends.interface import Documents, Gradients, Inputs, Options

__all__ = ["backward", "cache_folder", "forward", "precompile", "refusal"]

# Positions, and the sums of a few of them, must fit in 32 bits.
_MAX_TOKENS = 2**28


def refusal(inputs: Inputs, options: Options) -> str | None:
    q, shape = inputs.q, inputs.q.shape
    if not q.is_cuda:
        return (
            f"q is on {q.device}, and the CUDA kernels need a Hopper GPU; backend='reference' runs anywhere"
        )
    if max(shape[-3], inputs.k.shape[-3]) > _MAX_TOKENS:
        return f"a row of q or k has more than {_MAX_TOKENS} tokens; use more rows"
    return _card_refusal(q.get_device()) or _format_refusal(q.dtype, max(shape[-1], inputs.v.shape[-1]))


def forward(
    inputs: Inputs, documents: Documents, options: Options, into: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Unless the call is irregular, the output is `into`, which must be contiguous and aligned."""
    return _passes().forward(inputs, documents, options, into)


def backward(
    inputs: Inputs,
    documents: Documents,
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    into: list[Tensor] | None = None,
) -> Gradients:
    return _passes().backward(inputs, documents, options, out, lse, dout, dlse, into)


def precompile(
    dtype: torch.dtype,
    head_dim: int,
    options: Options,
    *,
    alibi: bool = False,
    v_dim: int | None = None,
    branches: bool = False,
) -> list[Path]:
    """Fills the cache with every kernel that such calls can use, and returns the files. It needs no GPU."""
    dims = head_dim, v_dim or head_dim
    if reason := _format_refusal(dtype, max(dims)):
        raise ValueError(reason)
    features = variants.Features.of(dtype, dims, options, alibi=alibi, trees=branches)
    wanted = variants.all_variants(features)
    compiler.cubins(wanted)
    files = [compiler.cache_file(variant) for variant in wanted]
    if not all(file.exists() for file in files):
        raise OSError(f"cannot write to {cache_folder()}; set DS_ATTN_CACHE to a writable folder")
    return files


def _format_refusal(dtype: torch.dtype, head_dim: int) -> str | None:
    if dtype not in (torch.bfloat16, torch.float16):
        other = "reference" if dtype == torch.float64 else "triton"
        return (
            f"the dtype is {dtype}, and the CUDA kernels take bfloat16 or float16; backend='{other}' takes it"
        )
    if head_dim > variants.MAX_HEAD_DIM:
        return (
            f"the head size is {head_dim}, and the CUDA kernels take up to {variants.MAX_HEAD_DIM}; "
            "backend='reference' takes any"
        )
    return None


@cache
def _card_refusal(index: int) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(index) != (9, 0):
        name = torch.cuda.get_device_name(index)
        return f"the CUDA kernels need a Hopper GPU, not {name}; backend='triton' runs on it"
    try:
        compiler.nvrtc_version()
    except RuntimeError as error:
        return str(error)
    return None


@cache
def _passes() -> ModuleType:
    """Imported on first use: machines without a GPU need not have the driver's bindings."""
    from ds_attn.backends.cuda import passes

    return passes
