"""Kernels that are ready to launch: all is known but the addresses of their tensors."""

from collections.abc import Sequence
from operator import getitem

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ds_attn.backends.cuda import driver
from ds_attn.backends.cuda.arguments import Call, Divisor, Schedule
from ds_attn.backends.cuda.fused_plan import opening_items, walks_up
from ds_attn.backends.cuda.listed_steps import list_steps
from ds_attn.backends.cuda.plan import Geometry, make_plan
from ds_attn.backends.cuda.tensor_map import Format
from ds_attn.backends.cuda.variants import SHARED_BYTES, SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options
from ds_attn.backends.tables import DeviceTables


class _UploadedPlan:
    def __init__(self, gpu: driver.Gpu, documents: Documents, options: Options, geometry: Geometry) -> None:
        plan = make_plan(documents, options, geometry, gpu.multiprocessors)
        arrays: dict[str, NDArray[np.integer]] = {"tiles": plan.tiles}
        if options.layout is not None:
            arrays["ranges"], arrays["listed_steps"] = list_steps(options.layout, documents, plan, geometry)
        if geometry.fused and geometry.members > 1:
            arrays["walks_up"] = walks_up(plan, geometry, gpu.multiprocessors)
        items = len(plan.tiles) * geometry.units
        self.blocks = min(gpu.multiprocessors, items)
        self.tables = DeviceTables(arrays.values(), gpu.device)
        self.schedule = bytes(
            Schedule(
                **dict(zip(arrays, map(Tensor.data_ptr, self.tables.on_current_stream()), strict=True)),
                tile_count=Divisor.of(len(plan.tiles)),
                units=geometry.units,
                items=items,
                opening_items=opening_items(plan, self.blocks) if geometry.fused else 0,
                last_claim=items + self.blocks - 1,
                section_units=Divisor.of(plan.section_units),
                stack_log2=geometry.stack.bit_length() - 1,
                members=Divisor.of(geometry.members),
                before=plan.before,
                after=plan.after,
            )
        )


class ScheduledKernel:
    """A persistent kernel. Its `Tensors` are those of resident rows, of streamed columns, and results."""

    def __init__(
        self,
        gpu: driver.Gpu,
        variant: Variant,
        documents: Documents,
        options: Options,
        geometry: Geometry,
        formats: Sequence[Sequence[Format]],
    ) -> None:
        key = ("cuda plan", gpu, geometry, options.left, options.right, options.layout)
        self._plan = documents.plan(key, lambda: _UploadedPlan(gpu, documents, options, geometry))
        self._grid = (gpu.function(variant), self._plan.blocks, variant.threads, SHARED_BYTES)
        boxes = ((SLAB_ROWS // geometry.stack, geometry.stack), (variant.step, 1), (WARP_ROWS, 1))
        self._maps = [
            format.maps(*box) for group, box in zip(formats, boxes, strict=True) for format in group
        ]
        self._ready_on: driver.Stream | None = None

    def launch(self, stream: driver.Stream, call: Call, *addresses: int) -> None:
        if stream is not self._ready_on:
            self._plan.tables.on_current_stream()
            self._ready_on = None if stream.is_captured else stream
        call.claimed = stream.counter_address
        tensors = b"".join(map(getitem, self._maps, addresses))
        driver.launch(*self._grid, stream.handle, tensors, self._plan.schedule, bytes(call))
