"""Host-built tables on the card, safe to use from any stream and from CUDA graphs."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A CUDA graph keeps the addresses of its tables but not their tensors, and we cannot see it end.
_captured: set["DeviceTables"] = set()


def raw_stream(device_index: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` builds an object, which is much slower."""
    return torch._C._cuda_getCurrentRawStream(device_index)


class DeviceTables:
    def __init__(self, arrays: Iterable[NDArray[np.integer]], device: torch.device) -> None:
        self._device = device
        self._tensors = [torch.from_numpy(array) for array in arrays]
        self._streams: set[int] = set()  # that may use the tables; none off the GPU
        if device.type != "cuda":
            return
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "attention must run once, forward and backward, with the same packing, shapes and options "
                "before a CUDA graph captures it"
            )
        # Through pinned memory, so that the host does not wait for the stream.
        self._tensors = [tensor.pin_memory().to(device, non_blocking=True) for tensor in self._tensors]
        self._uploader = torch.cuda.current_stream(device)
        self._streams = {self._uploader.cuda_stream}

    def on_current_stream(self) -> list[Tensor]:
        """The tables, for a kernel that is about to be launched."""
        if not self._streams:
            return self._tensors
        if torch.cuda.is_current_stream_capturing():
            _captured.add(self)
        elif raw_stream(self._device.index) not in self._streams:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._uploader)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.add(stream.cuda_stream)
        return self._tensors
