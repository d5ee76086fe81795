"""The order in which ZeRO-3 gets its gradients."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

from ds_attn._deepspeed.leaves import LeafWatch
from ds_attn._deepspeed.ties import Tie
from ds_attn._deepspeed.zero_gradients import ZeroGradients
from ds_attn.parallel.census import Totals


class Zero3Gradients(ZeroGradients):
    """Replicas run the same modules, so gradients come in one order. A leaf's go in together, or zeros."""

    def __init__(self, engine: DeepSpeedEngine, ties: Sequence[Tie]) -> None:
        super().__init__(engine, ties)
        zero = self.zero
        zero._get_norm_groups = lambda: [self.norm]
        for hook in zero._leaf_module_hooks:
            hook.remove()
        self._in_leaves = dict.fromkeys(one for group in zero.leaf_parameters.values() for one in group)
        self._finished: set[Tensor] = set()  # those of the leaves that this round is through with
        self._shared: set[Tensor] | None = None
        self._in_step: set[Tensor] = set()
        # DeepSpeed 0.19 resets only the shares in a step's first round, and offloads only those in its last.
        self._needs_all_at_edges = not hasattr(zero, "_fill_missing_grad_partitions")
        for parameter in self._in_leaves:
            self.hooks.append(parameter.register_post_accumulate_grad_hook(self._on_gradient))
        for module in engine.module.modules():
            is_outermost_leaf = vars(module).get("_z3_leaf") and "ds_id" in vars(module)
            if is_outermost_leaf and (own := [one for one in module.parameters() if one in self._in_leaves]):
                finish = functools.partial(self._finish_leaf, own)
                self.hooks += LeafWatch(module, engine.device, finish).handles

    def _finish_leaf(self, parameters: list[Tensor]) -> None:
        self._finished.update(parameters)
        if self._shared is None:
            self._shared = self._find_shared()
        if self.is_open and not self.zero._coalesce_grad_reduction:
            for parameter in filter(self.is_due, parameters):
                if parameter not in self._shared:
                    self.hand_over(parameter)

    def _find_shared(self) -> set[Tensor]:
        """The parameters that more than one module gathers. Their gradients are whole only at the end."""
        users: collections.Counter[Tensor] = collections.Counter()
        for module in self.engine.module.modules():
            if "ds_id" in vars(module):  # the modules inside a leaf have none
                own = module.parameters(recurse=bool(vars(module).get("_z3_leaf")))
                users.update({*own, *vars(module).get("_external_params", {}).values()})
        return {parameter for parameter, count in users.items() if count > 1}

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            parameter.grad = None
        else:  # torch checks the shape, and a parameter that ZeRO-3 has released is empty
            parameter.grad = torch.empty_like(parameter)
            parameter.grad.data = gradient.to(parameter.dtype)

    def arrive(self, parameter: Tensor) -> None:
        if parameter not in self._in_leaves:
            self.hand_over(parameter)

    def hand_over_the_rest(self) -> None:
        is_edge = not self.rounds or self.zero.is_gradient_accumulation_boundary()
        needs_all = is_edge and self._needs_all_at_edges
        for parameter in filter(self.is_due, self.parameters if needs_all else self._in_leaves):
            if needs_all or parameter in self._finished or parameter.grad is not None:
                self.hand_over(parameter)

    def start_round(self) -> None:
        super().start_round()
        self._finished.clear()
        self._shared = None
        self.zero.micro_step_id = self.rounds  # at 0 a gradient replaces the stored one, later it is added

    def clear_share(self, parameter: Any) -> None:
        if self._needs_all_at_edges:
            self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[parameter.ds_id].zero_()

    def take(self, parameter: Tensor) -> None:
        self.engine.sharded_weights.note(f'had a gradient for "{self.engine.param_names.get(parameter)}"')
        self._in_step.add(parameter)
        self._take(parameter)

    def shares(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.zero.offload_optimizer:
            yield from self.offloaded_norms()
            return
        for index, parameters in enumerate(self.zero.fp16_groups):
            pairs = zip(parameters, self.zero.averaged_gradients[index], strict=True)
            yield from (pair for pair in pairs if pair[0] in self._in_step)  # others may be the last step's

    def end_step(self, totals: Totals) -> None:
        super().end_step(totals)
        self._in_step.clear()

    def discard(self) -> None:
        super().discard()
        self._in_step.clear()
        for bucket in self.zero.ipg_buckets.values():
            bucket.clear_params()
        self.zero.reset_cpu_buffers()
