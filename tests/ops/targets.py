"""The backends under test, each with the device it runs on."""

from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def dtype(self):
        return torch.bfloat16 if self.device == "cuda" else torch.float32

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, dtype=self.dtype)


REFERENCE = pytest.param(Target("reference", "cpu"), id="reference")
INTERPRETED = pytest.param(
    Target("triton", "cpu"),
    id="interpreted",
    marks=pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret"),
)
_IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
CUDA = pytest.param(
    Target("cuda", "cuda"),
    id="cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not _IS_HOPPER, reason="needs a Hopper GPU")],
)
TRITON = pytest.param(Target("triton", "cuda"), id="triton", marks=pytest.mark.gpu)

on_every_backend = pytest.mark.parametrize("target", [REFERENCE, INTERPRETED, CUDA, TRITON])
on_fast_backends = pytest.mark.parametrize("target", [REFERENCE, CUDA, TRITON])  # too long to interpret
on_gpu_backends = pytest.mark.parametrize("target", [CUDA, TRITON])
