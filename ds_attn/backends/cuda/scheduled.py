"""A kernel together with its plan on the card, ready to launch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_attn.backends.cuda import driver
from ds_attn.backends.cuda.arguments import Call, Schedule
from ds_attn.backends.cuda.listed_steps import list_steps
from ds_attn.backends.cuda.plan import Heads, make_plan
from ds_attn.backends.cuda.tensor_map import ragged
from ds_attn.backends.cuda.variants import SHARED_BYTES, SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options

# A CUDA graph keeps the addresses of its plans but not their tensors, and we cannot see it end.
_captured: set["ScheduledKernel"] = set()


class ScheduledKernel:
    def __init__(
        self, gpu: driver.Gpu, variant: Variant, documents: Documents, options: Options, heads: Heads
    ) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "attention must run once, forward and backward, with the same packing, shapes and options "
                "before a CUDA graph captures it"
            )
        plan = make_plan(documents, options, variant, heads, gpu.multiprocessors)
        items = len(plan.tiles) * heads.units
        tables = [plan.tiles]
        if options.layout is not None:
            tables += list_steps(options.layout, documents, plan, variant, heads)
        self._tables = [_upload(table, gpu.device) for table in tables]
        self._uploaded = torch.cuda.current_stream(gpu.device).record_event()
        self._streams = {gpu.stream()}
        self._schedule = bytes(
            Schedule(
                *(table.data_ptr() for table in self._tables),
                tile_count=len(plan.tiles),
                units=heads.units,
                last_item=items - 1,
                section_units=plan.section_units,
                stack_log2=heads.stack.bit_length() - 1,
                before=plan.before,
                after=plan.after,
            )
        )
        self._gpu = gpu
        self._variant = variant
        self._function = gpu.function(variant)
        self._stack = heads.stack
        self._blocks = min(gpu.multiprocessors, items)

    def launch(
        self, call: Call, resident: tuple[Tensor, ...], streamed: tuple[Tensor, ...], results: tuple[Tensor, ...]
    ) -> None:
        """The tensors are those of the kernel's `Tensors`, in its order."""
        stream = self._gpu.stream()
        capturing = torch.cuda.is_current_stream_capturing()
        if capturing:
            _captured.add(self)
        elif stream not in self._streams:
            self._share_with_current_stream()
        counter = self._gpu.work_counter(stream, capturing)
        call.claimed = counter.data_ptr()
        maps = [ragged(tensor, SLAB_ROWS // self._stack, self._stack) for tensor in resident]
        maps += [ragged(tensor, self._variant.step) for tensor in streamed]
        maps += [ragged(tensor, WARP_ROWS) for tensor in results]
        arguments = b"".join(maps), self._schedule, bytes(call)
        driver.launch(self._function, self._blocks, self._variant.threads, SHARED_BYTES, stream, *arguments)

    def _share_with_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self._gpu.device)
        stream.wait_event(self._uploaded)
        for table in self._tables:
            table.record_stream(stream)
        self._streams.add(stream.cuda_stream)


def _upload(table: NDArray[np.int32], device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the stream."""
    pinned = torch.empty(table.shape, dtype=torch.int32, device="cpu", pin_memory=True)
    pinned.numpy()[...] = table
    return pinned.to(device, non_blocking=True)
