"""The Hopper backend: plans the work, compiles the kernels in csrc/ and launches them."""

from ds_attn.backends.interface import Inputs, Options


def refusal(inputs: Inputs, options: Options) -> str | None:
    return "the CUDA kernels are not built yet"
