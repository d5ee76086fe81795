"""Host-built tables on the card, safe to use from any stream and from CUDA graphs."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# CUDA copies so much from unpinned memory without waiting for the stream.
_ASYNCHRONOUS_BYTES = 64 * 1024

# A CUDA graph keeps the addresses of its tables but not their tensors, and we cannot see it end.
_captured: set["DeviceTables"] = set()


def raw_stream(device_index: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` builds an object, which is much slower."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def staging(size: int, device: torch.device) -> Tensor:
    """Bytes on the host from which `DeviceTables` can upload with no further copy."""
    is_pinned = device.type == "cuda" and size > _ASYNCHRONOUS_BYTES
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)


def _upload(array: NDArray[np.integer] | Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for the stream."""
    table = array if isinstance(array, Tensor) else torch.from_numpy(array)
    if table is not array and array.nbytes > _ASYNCHRONOUS_BYTES:
        table = staging(array.nbytes, device).view(table.dtype).view(table.shape)
        table.numpy()[...] = array  # torch's own copy would wake its thread pool, which takes longer
    return table.to(device, non_blocking=True)


class DeviceTables:
    def __init__(self, arrays: Iterable[NDArray[np.integer] | Tensor], device: torch.device) -> None:
        self._device = device
        self._streams: set[int] = set()  # that may use the tables; none off the GPU
        if device.type != "cuda":
            self._tensors = [torch.as_tensor(array, device=device) for array in arrays]
            return
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "attention must run once, forward and backward, with the same packing, shapes and options "
                "before a CUDA graph captures it"
            )
        self._tensors = [_upload(array, device) for array in arrays]
        self._uploader = torch.accelerator.current_stream(device.index)
        self._streams = {raw_stream(device.index)}

    def on_current_stream(self) -> list[Tensor]:
        """The tables, for a kernel that is about to be launched."""
        if not self._streams:
            return self._tensors
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        elif (handle := raw_stream(self._device.index)) not in self._streams:
            stream = torch.accelerator.current_stream(self._device.index)
            stream.wait_stream(self._uploader)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.add(handle)
        return self._tensors
