"""Gradients at fixed addresses, to which a recorded backward pass adds its own."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ds_attn.nn.fast.node import will_run

_ALIGNMENT = 128  # elements


class GradientSums:
    """Where nobody watches gradients arrive, these are the parameters' `.grad`, and autograd adds nothing.

    `optional_hooks` are the ids of those hooks that need not run after an accumulation.
    """

    def __init__(self, parameters: list[Tensor], optional_hooks: Collection[int]) -> None:
        self.parameters, self._optional_hooks = parameters, frozenset(optional_hooks)
        sizes = (-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in parameters)
        *self._starts, size = accumulate(sizes, initial=0)
        self._flat = parameters[0].new_empty(size)
        self._addresses = [view.data_ptr() for view in self._views(self._flat)]
        self._own_references = self._references()
        self._accumulators: list[Any] = [
            torch.autograd.graph.get_gradient_edge(one).node for one in parameters
        ]
        self._hooks_of_accumulators = []
        for accumulator in self._accumulators:
            for register in (accumulator.register_prehook, accumulator.register_hook):
                with register(print) as probe:  # torch shows a node's hooks only to a hook
                    self._hooks_of_accumulators.append(probe.hooks_dict_ref())

    @contextlib.contextmanager
    def by_parameter(self) -> Iterator[dict[Tensor, Tensor]]:
        """The sums, for a recording. A view that outlived it would look like somebody's gradient."""
        views = dict(zip(self.parameters, self._views(self._flat), strict=True))
        yield views
        views.clear()

    def _are_watched(self) -> bool:
        return any(self._hooks_of_accumulators) or any(
            parameter._backward_hooks
            or not self._optional_hooks.issuperset(parameter._post_accumulate_grad_hooks or ())
            for parameter in self.parameters
        )

    def around(self, add: Callable[[], None]) -> list[Tensor] | list[None]:
        """Runs a backward pass that adds to the sums, and returns what autograd has left to accumulate."""
        if not self._are_watched() and all(map(will_run, self._accumulators)) and self._become_gradients():
            add()
            return [None] * len(self.parameters)
        earlier = self._flat.clone() if self._are_in_use() else None
        self._flat.zero_()
        add()
        found = self._views(self._flat.clone())
        if earlier is not None:
            self._flat.copy_(earlier)
        return found

    def _become_gradients(self) -> bool:
        gradients = [parameter.grad for parameter in self.parameters]
        if [None if gradient is None else gradient.data_ptr() for gradient in gradients] == self._addresses:
            return True
        if self._are_in_use():
            return False
        self._flat.zero_()
        for parameter, gradient, view in zip(
            self.parameters, gradients, self._views(self._flat), strict=True
        ):
            parameter.grad = view if gradient is None else view.copy_(gradient)
        return True

    def _are_in_use(self) -> bool:
        return self._references() > self._own_references

    def _references(self) -> int:
        return torch._C._storage_Use_Count(self._flat.untyped_storage()._cdata)

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [
            flat.as_strided(parameter.shape, parameter.stride(), start)
            for parameter, start in zip(self.parameters, self._starts, strict=True)
        ]
