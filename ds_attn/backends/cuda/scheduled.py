"""A kernel together with its plan on the card, ready to launch."""

from torch import Tensor

from ds_attn.backends.cuda import driver
from ds_attn.backends.cuda.arguments import Call, Schedule
from ds_attn.backends.cuda.listed_steps import list_steps
from ds_attn.backends.cuda.plan import Geometry, make_plan
from ds_attn.backends.cuda.tensor_map import ragged
from ds_attn.backends.cuda.variants import SHARED_BYTES, SLAB_ROWS, WARP_ROWS, Variant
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
    def __init__(
        self, gpu: driver.Gpu, variant: Variant, documents: Documents, options: Options, geometry: Geometry
    ) -> None:
        key = ("cuda plan", gpu, geometry, options.left, options.right, options.layout)
        self._plan = documents.plan(key, lambda: _UploadedPlan(gpu, documents, options, geometry))
        self._gpu = gpu
        self._function = gpu.function(variant)
        self._threads = variant.threads
        self._step = variant.step
        self._stack = geometry.stack

    def launch(
        self,
        call: Call,
        resident: tuple[Tensor, ...],
        streamed: tuple[Tensor, ...],
        results: tuple[Tensor, ...],
    ) -> None:
        """The tensors are those of the kernel's `Tensors`, in its order."""
        plan, stream = self._plan, self._gpu.stream()
        plan.tables.on_current_stream()
        counter = self._gpu.work_counter(stream)
        call.claimed = counter.data_ptr()
        maps = b""
        for tensor in resident:
            maps += ragged(tensor, SLAB_ROWS // self._stack, self._stack)
        for tensor in streamed:
            maps += ragged(tensor, self._step)
        for tensor in results:
            maps += ragged(tensor, WARP_ROWS)
        driver.launch(
            self._function, plan.blocks, self._threads, SHARED_BYTES, stream, maps, plan.schedule, bytes(call)
        )
