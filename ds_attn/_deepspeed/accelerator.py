"""DeepSpeed's accelerator: this rank's device, and what it must not refuse there."""

import deepspeed
import torch


def current_device() -> torch.device:
    return torch.device(deepspeed.get_accelerator().current_device_name())


def allow_fp16_on_cpu() -> None:
    """Torch computes in fp16 on any CPU, but DeepSpeed refuses where that is slow."""
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True
