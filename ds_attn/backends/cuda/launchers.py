"""Kernels that are ready to launch: all is known but the addresses of their tensors."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import getitem

import numpy as np
from numpy.typing import NDArray

from ds_attn.backends.cuda import driver, span_plan
from ds_attn.backends.cuda.arguments import Call, Divisor, Schedule
from ds_attn.backends.cuda.fused_plan import opening_items, walks_up
from ds_attn.backends.cuda.listed_steps import list_steps
from ds_attn.backends.cuda.plan import make_plan
from ds_attn.backends.cuda.tensor_map import ALIGNMENT, Format
from ds_attn.backends.cuda.tiles import Geometry
from ds_attn.backends.cuda.variants import SHARED_BYTES, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options
from ds_attn.backends.tables import DeviceTables, staging


class _Tables(DeviceTables):
    """With their addresses, by their names in `Schedule`. They share one upload, which spares the host."""

    def __init__(self, arrays: Mapping[str, NDArray[np.integer]], gpu: driver.Gpu) -> None:
        sizes = (-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays.values())
        *offsets, size = accumulate(sizes, initial=0)
        on_host = staging(size, gpu.device)
        joined = on_host.numpy()
        for offset, array in zip(offsets, arrays.values(), strict=True):
            joined[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
        super().__init__([on_host], gpu.device)
        start = self._tensors[0].data_ptr()
        self.addresses = {name: start + offset for name, offset in zip(arrays, offsets, strict=True)}


def _upload_with_spans(
    arrays: dict[str, NDArray[np.integer]], gpu: driver.Gpu, documents: Documents, with_positions: bool
) -> tuple[list[_Tables], dict[str, int]]:
    """All kernels share the tables of spans, which travel with the first one's."""
    if (spans := documents.spans) is None:
        return [own := _Tables(arrays, gpu)], own.addresses
    uploads: list[_Tables] = []

    def upload_both() -> _Tables:
        uploads.append(_Tables(arrays | span_plan.key_tables(spans, with_positions), gpu))
        return uploads[0]

    first = documents.plan(("cuda spans", gpu, with_positions), upload_both)
    if uploads:
        return uploads, first.addresses
    own = _Tables(arrays, gpu)
    shared = {name: first.addresses[name] for name in first.addresses.keys() & span_plan.KEY_TABLES}
    return [first, own], own.addresses | shared


class _UploadedPlan:
    def __init__(self, gpu: driver.Gpu, documents: Documents, options: Options, geometry: Geometry) -> None:
        most_blocks = gpu.blocks(options.sm_margin)
        plan = make_plan(documents, options, geometry, most_blocks)
        arrays: dict[str, NDArray[np.integer]] = {"tiles": plan.tiles}
        if options.layout is not None:
            arrays["ranges"], arrays["listed_steps"] = list_steps(options.layout, documents, plan, geometry)
        if geometry.fused and geometry.members > 1:
            arrays["walks_up"] = walks_up(plan, geometry, most_blocks)
        if plan.span_ranges is not None:
            run = WARP_ROWS if geometry.rows_are_keys else geometry.step
            arrays["span_ranges"] = plan.span_ranges
            arrays["reaches"] = span_plan.reaches(documents, options, run).table()
        items = len(plan.tiles) * geometry.units
        self.blocks = min(most_blocks, items)
        self._tables, addresses = _upload_with_spans(arrays, gpu, documents, geometry.positions)
        box_tokens, box_heads = geometry.box
        self.schedule = bytes(
            Schedule(
                **addresses,
                tile_count=Divisor.of(len(plan.tiles)),
                units=geometry.units,
                items=items,
                opening_items=opening_items(plan, self.blocks) if geometry.fused else 0,
                last_claim=items + self.blocks - 1,
                section_units=Divisor.of(plan.section_units),
                stack=geometry.stack,
                stack_factor=-(-(2**16) // geometry.stack),
                box_warps=box_tokens * box_heads // WARP_ROWS,
                members=Divisor.of(geometry.members),
                before=plan.before,
                after=plan.after,
                tree_window=options.finite_sides(documents)[0],
                k_len=documents.k_len,
            )
        )

    def use_on_current_stream(self) -> None:
        for tables in self._tables:
            tables.on_current_stream()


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
        key = ("cuda plan", gpu, geometry, options.left, options.right, options.layout, options.sm_margin)
        self._plan = documents.plan(key, lambda: _UploadedPlan(gpu, documents, options, geometry))
        self._grid = (gpu.function(variant), self._plan.blocks, variant.threads, SHARED_BYTES)
        boxes = (geometry.box, (variant.step, 1), (WARP_ROWS, 1))
        self._maps = [
            format.maps(*box) for group, box in zip(formats, boxes, strict=True) for format in group
        ]
        self._ready_on: driver.Stream | None = None

    def launch(self, stream: driver.Stream, call: Call, *addresses: int) -> None:
        if stream is not self._ready_on:
            self._plan.use_on_current_stream()
            self._ready_on = None if stream.is_captured else stream
        call.claimed = stream.counter_address
        tensors = b"".join(map(getitem, self._maps, addresses))
        driver.launch(*self._grid, stream.handle, tensors, self._plan.schedule, bytes(call))
