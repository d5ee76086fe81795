"""The order in which ZeRO-1 and ZeRO-2 get their gradients."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor

from ds_attn._deepspeed.flat_update import FlatUpdate
from ds_attn._deepspeed.ties import Tie
from ds_attn._deepspeed.zero_gradients import ZeroGradients
from ds_attn.parallel.census import Totals


class Zero2Gradients(ZeroGradients):
    """Also ZeRO-1. Gradients queue in one order, and those that a replica lacks go in as zeros at the end.

    A missing one holds up those behind it. So after each step the order becomes that in which they arrived,
    with those that any replica has missed at the end.
    """

    def __init__(self, engine: DeepSpeedEngine, ties: Sequence[Tie]) -> None:
        super().__init__(engine, ties)
        zero = self.zero
        self._groups = {one: index for index, group in enumerate(zero.bit16_groups) for one in group}
        self._order = list(reversed(self.parameters))
        self._queue: collections.deque[Tensor] | None = None
        self._arrived: dict[Tensor, int] = {}
        self._is_alone = engine.seq_dp_world_size == 1 and not engine.has_moe_layers
        # Ranks that exchange activations would block each other, if one reduced while another still waited.
        shares_rows = engine.mesh.sequence is not None or engine.sequence_parallel_size > 1
        self._queues = not (self._is_alone or engine.has_moe_layers or shares_rows)
        zero.scaled_global_norm = lambda: self.norm
        if zero.compute_grad_norm:  # an overflow shows in the norm, so the scan for one is a pass too many
            zero.check_overflow = lambda partition_gradients=True: None
        if not (zero.partition_gradients or zero.use_grad_accum_attribute or zero.overlap_comm):
            self.optional_hooks = [hook.id for hook in zero._grad_acc_hooks]  # `finish` hands everything over
        FlatUpdate(zero)

    def gradient_of(self, parameter: Any) -> Tensor | None:
        if self.zero.use_grad_accum_attribute and parameter in self.parameters:
            self.zero._fill_param_grad_accum_attribute(parameter)
            return parameter.grad_accum
        return parameter.grad

    def set_gradient(self, parameter: Any, gradient: Tensor | None) -> None:
        in_fp32 = self.zero.use_grad_accum_attribute and parameter in self.parameters
        value = None if gradient is None else gradient.to(self.sum_dtype if in_fp32 else parameter.dtype)
        setattr(parameter, "grad_accum" if in_fp32 else "grad", value)

    def arrive(self, parameter: Tensor) -> None:
        if self._is_alone:
            self.hand_over(parameter)
        elif self._queues:
            self._arrived.setdefault(parameter, len(self._arrived))
            if self._queue is None:
                self._queue = collections.deque(filter(self.is_due, self._order))
            while self._queue and self._queue[0] in self._arrived:
                self.hand_over(self._queue.popleft())

    def hand_over_the_rest(self) -> None:
        self.zero.setup_buckets()
        for parameter in filter(self.is_due, self._order):
            if not self._is_alone or self.zero.cpu_offload or self.gradient_of(parameter) is not None:
                self.hand_over(parameter)
        if self._queues and self.zero.partition_gradients:
            for parameter in self._order:
                if parameter not in self.out_of_reach:
                    place = self._arrived.get(parameter, len(self._order) * self.engine.seq_dp_world_size)
                    self.places[parameter] = max(place, self.places.get(parameter, 0))

    def start_round(self) -> None:
        super().start_round()
        self._queue = None
        self._arrived.clear()

    def end_step(self, totals: Totals) -> None:
        super().end_step(totals)
        if self._queues:
            self._order.sort(key=totals.place_of)
        self.places = {}

    def clear_share(self, parameter: Tensor) -> None:
        shares = getattr(self.zero, "accumulated_grads_in_cpu", None)  # only offloading has them
        if isinstance(shares, dict) and (key := self.zero.get_param_id(parameter)) in shares:  # 0.20: a list
            shares[key].zero_()

    def take(self, parameter: Tensor) -> None:
        if not self.engine.needs_no_reduction():
            self.zero.setup_buckets()
            self._take(parameter, self._groups[parameter])

    def shares(self) -> Iterator[tuple[Tensor, Tensor]]:
        zero = self.zero
        if zero.cpu_offload:
            yield from self.offloaded_norms()
        elif zero.compute_grad_norm:
            for index, parameters in enumerate(zero.params_in_partition):
                pieces = (
                    piece for piece in zero.averaged_gradients[index] if not hasattr(piece, "_zero_padding")
                )
                yield from zip(parameters, pieces, strict=False)

    def discard(self) -> None:
        zero, is_clean = self.zero, not (self.rounds or self.handed)
        super().discard()
        if is_clean:
            return
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero.extra_large_param_to_reduce.clear()
        zero.previous_reduced_grads.clear()
        zero.params_already_reduced = [False] * len(zero.params_already_reduced)
        zero._release_ipg_buffers()
        zero.micro_step_id = -1
        for sums in (zero.averaged_gradients, zero.all_grad_tensors):
            sums.update(dict.fromkeys(sums))
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            zero._offload_accumulated_param_ids = set()
            zero._offload_partition_only_param_ids = set()
            zero._offload_unpublished_param_ids = set()
