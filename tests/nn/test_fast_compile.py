"""The kernels that hold tiles in shared memory compile for the smallest card, and fit it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

from ds_attn.nn.fast import HIGHEST_GATE_RANK
from ds_attn.nn.fast.adapted_gate import AdaptedGate
from ds_attn.nn.fast.adapted_sum import add_term_and_residual
from tests.backends.triton.offline import SHARED_BYTES, compiling_for


def shared_bytes(card):
    with compiling_for(card) as kernels:
        for dtype in (torch.bfloat16, torch.float32):
            tokens, width, rank = 70, 1000, HIGHEST_GATE_RANK
            matrices = [torch.empty(shape, dtype=dtype) for shape in [(width, rank)] * 2 + [(rank, width)]]
            gate = AdaptedGate(matrices, 2.0, "silu")
            given = [torch.empty(tokens, size, dtype=dtype) for size in (2 * width, 2 * rank)]
            gated, narrow = gate.forward(*given)
            gate.backward(*given, gated, narrow)
            add_term_and_residual(gated, gated, narrow, matrices[0], 2.0)
    return [kernel.metadata.shared for kernel in kernels]


def test_the_adapters_kernels_fit_at_the_gate_s_highest_rank(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sizes = pool.submit(shared_bytes, 80).result()
    assert 0 < max(sizes) <= SHARED_BYTES[80], sizes
