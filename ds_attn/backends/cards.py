"""Whether the small Triton kernels of the layers and the optimizer can run."""

import functools
import logging

import torch
from torch import Tensor


def runs_kernels(tensor: Tensor) -> bool:
    if not tensor.is_cuda:
        return False
    card = tensor.get_device()
    return card == torch._C._cuda_getDevice() and _runs_triton(card)


@functools.cache
def _runs_triton(card: int) -> bool:
    if torch.cuda.get_device_capability(card) < (8, 0):
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds Triton's own module, with a C compiler
    except Exception as error:
        logging.getLogger("ds_attn").warning("The layers run unfused, since Triton cannot start (%s).", error)
        return False
    return True
