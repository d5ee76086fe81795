"""Kernels that are ready to launch: all is known but the addresses of their tensors."""

from collections.abc import Sequence
from operator import getitem

from ds_attn.backends.cuda import driver
from ds_attn.backends.cuda.arguments import Call, Schedule
from ds_attn.backends.cuda.listed_steps import list_steps
from ds_attn.backends.cuda.plan import Geometry, make_plan
from ds_attn.backends.cuda.tensor_map import Format
from ds_attn.backends.cuda.variants import ROW_PASS_THREADS, SHARED_BYTES, SLAB_ROWS, WARP_ROWS, Variant
from ds_attn.backends.interface import Documents, Options
from ds_attn.backends.tables import DeviceTables


class _UploadedPlan:
    def __init__(self, gpu: driver.Gpu, documents: Documents, options: Options, geometry: Geometry) -> None:
        plan = make_plan(documents, options, geometry, gpu.multiprocessors)
        arrays = [plan.tiles]
        if options.layout is not None:
            arrays += list_steps(options.layout, documents, plan, geometry)
        items = len(plan.tiles) * geometry.units
        self.blocks = min(gpu.multiprocessors, items)
        self.tables = DeviceTables(arrays, gpu.device)
        self.schedule = bytes(
            Schedule(
                *(table.data_ptr() for table in self.tables.on_current_stream()),
                tile_count=len(plan.tiles),
                units=geometry.units,
                last_item=items - 1,
                section_units=plan.section_units,
                stack_log2=geometry.stack.bit_length() - 1,
                members=geometry.members,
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


class RowPass:
    """A kernel with a thread for every 8 elements of tensors that are shaped as q."""

    def __init__(self, gpu: driver.Gpu, variant: Variant, *formats: Format) -> None:
        batch, tokens, heads, dim = formats[0][:4]
        blocks = batch * heads * -(-tokens * (dim // 8) // ROW_PASS_THREADS)
        self._grid = (gpu.function(variant), blocks, ROW_PASS_THREADS, 0)
        self._formats = formats

    def launch(self, stream: driver.Stream, call: Call, *addresses: int) -> None:
        driver.launch(*self._grid, stream.handle, *map(Format.strided, self._formats, addresses), bytes(call))
