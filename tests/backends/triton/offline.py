"""Compile the kernels of a call for any card, with no GPU, in a process without the interpreter."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import ds_attn
from ds_attn.backends.interface import Documents, Inputs, KeySpans, Options
from ds_attn.backends.triton import launch

# The shared memory of a program. sm_86 and sm_89 get the tiles of sm_80, and have this much.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, "gfx90a": 64 * 1024, "gfx942": 64 * 1024}


def compile_call(
    card, dtype, dim, *, v_dim=None, length=256, heads=4, every_option=False, block=None, tree=False
):
    """The compiled kernels that a forward and a backward pass would launch."""
    q = torch.empty(1, length, heads, dim, dtype=dtype)
    inputs = Inputs(q, q[:, :, :2], q.new_empty(1, length, 2, v_dim or dim))
    options = Options(scale=0.1, right=0)
    if every_option:
        bias = torch.empty(1, 1, length, length, requires_grad=True)
        seed = torch.zeros(1, dtype=torch.int64)
        inputs = Inputs(*inputs[:3], torch.zeros(heads), torch.zeros(1, heads), bias, seed)
        options = options._replace(softcap=30.0, dropout_p=0.1)
    if block:
        blocks = -(-length // block)
        layout = ds_attn.BlockLayout.from_mask(torch.ones(heads, blocks, blocks, dtype=torch.bool), block)
        options = options._replace(layout=layout)
    zero, lengths = np.array([0]), np.array([length])
    tokens = np.arange(length, dtype=np.int32)[None]
    spans = KeySpans(tokens, np.full_like(tokens, length), tokens) if tree else None
    documents = Documents(1, length, length, zero, zero, lengths, zero, lengths, spans)

    with compiling_for(card) as kernels:
        launch.card_of.cache_clear()
        out, lse = launch.forward(inputs, documents, options)
        launch.backward(inputs, documents, options, out, lse, out, lse if every_option else None)
    return kernels


@contextlib.contextmanager
def compiling_for(card):
    """Yields a list, to which each launch adds its compiled kernel in place of running it."""
    kernels = []

    def compile_only(function, grid):
        return lambda *args, **kwargs: kernels.append(function.run(*args, grid=grid, warmup=True, **kwargs))

    is_amd = isinstance(card, str)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: card,  # Triton keeps its compiled kernels per device.
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("hip", card, 64) if is_amd else GPUTarget("cuda", card, 32),
            utils=SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": SHARED_BYTES[card]}),
        )
    )
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", compile_only),
        mock.patch("torch.cuda.get_device_capability", lambda device: divmod(90 if is_amd else card, 10)),
    ):
        yield kernels


def resources(kernel):
    common = {"name": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared}
    if "amdgcn" in kernel.asm:
        return common | {"tensor_cores": "v_mfma" in kernel.asm["amdgcn"]}
    return common | {
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "async_loads": "cp.async" in kernel.asm["ptx"],
    }


def resources_of_call(*args, **kwargs):
    return [resources(kernel) for kernel in compile_call(*args, **kwargs)]
