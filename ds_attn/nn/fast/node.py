"""Makes a part of a layer, whose passes are written out, one node of autograd's graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]
# From a weight to its gradient of earlier micro-batches, which the caller then owns, or to None.
TakeEarlier = Callable[[Tensor], Tensor | None]


class Forward(NamedTuple):
    outputs: tuple[Tensor, ...]
    saved: Sequence[Tensor | None]
    # Completes the outputs, through their `.data`. A recomputation that has all it needs ends before it.
    finish: Callable[[], object] = lambda: None


class Backward(NamedTuple):
    of_inputs: Sequence[Tensor]
    of_parameters: Callable[[TakeEarlier], Gradients]  # a schedule may put these off


class WrittenOut(ABC):
    """The passes of one call. They run outside autograd, and the object holds no activations."""

    parameters: list[Tensor]

    @abstractmethod
    def forward(self, *inputs: Tensor) -> Forward: ...

    @abstractmethod
    def backward(self, saved: Sequence[Any], *d_outputs: Tensor) -> Backward: ...

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        unfinished: list[Callable[[], object]] = []
        # Function.apply adds only work for torch.func's transforms, under which the plain path runs.
        outputs = super(torch.autograd.Function, _Node).apply(*inputs, *self.parameters, self, unfinished)  # type: ignore[misc]
        with torch.no_grad():
            unfinished[0]()
        return outputs


class _Node(torch.autograd.Function):
    splittable = True  # a schedule may ask for the inputs' gradients, and call again for the parameters'

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, passes, unfinished = arguments
        ctx.passes, ctx.inputs, ctx.put_off = passes, len(tensors) - len(passes.parameters), None
        outputs, saved, finish = passes.forward(*tensors[: ctx.inputs])
        ctx.trains = any(ctx.needs_input_grad[ctx.inputs :])
        ctx.save_for_backward(*saved, *passes.parameters)  # so that autograd notices if a parameter changes
        unfinished.append(finish)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        wanted, parameters = ctx.needs_input_grad, ctx.passes.parameters
        is_second_call = ctx.put_off is not None  # the schedule then runs the accumulators itself
        of_inputs, of_parameters, ctx.put_off = [None] * ctx.inputs, ctx.put_off, None
        if of_parameters is None or any(wanted[: ctx.inputs]):
            of_inputs, of_parameters = ctx.passes.backward(ctx.saved_tensors[: -len(parameters)], *d_outputs)
        if not any(wanted[ctx.inputs :]):
            ctx.put_off = of_parameters if ctx.trains else None
            return *of_inputs, *[None] * (len(parameters) + 2)

        accumulators = dict(zip(map(id, parameters), ctx.next_functions[ctx.inputs :], strict=True))

        def take_earlier(weight: Tensor) -> Tensor | None:
            accumulator, earlier = accumulators[id(weight)][0], weight.grad
            if accumulator is None or earlier is None or not (is_second_call or will_run(accumulator)):
                return None
            return _take_gradient(weight, earlier, accumulator)

        return *of_inputs, *of_parameters(take_earlier), None, None


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("ds_attn's layers have no second derivative, so create_graph must be False")


def will_run(accumulator: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # its answer within `torch.autograd.grad`
        return False


def _take_gradient(weight: Tensor, earlier: Tensor, accumulator: Any) -> Tensor | None:
    """Take `weight.grad` away, if its sum with a new gradient can go to autograd in the new one's place.

    Autograd then stores the sum where it would have added the two, and runs the hooks that come after that.
    One that comes before would see the sum.
    """
    if not weight.requires_grad or weight._backward_hooks:
        return None
    if earlier.dtype != weight.dtype or earlier.layout != torch.strided or earlier.requires_grad:
        return None
    with accumulator.register_prehook(_take_gradient) as probe:  # torch shows a node's hooks only to a hook
        if len(probe.hooks_dict_ref()) > 1:
            return None
    weight.grad = None
    return earlier
