"""Activation checkpointing that is right under every ZeRO stage.

It is torch's non-reentrant checkpoint, whatever "use_reentrant" says: the reentrant kind trains nothing
behind an integer or frozen input, and runs hooks once per segment.
"""

import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.utils import _pytree as pytree

from ds_attn._deepspeed.recomputation import ForwardState
from ds_attn.ops.replay import Forward, intercept_forward
from ds_attn.runtime.activations import ActivationStore
from ds_attn.runtime.buffers import BufferHistory, modules_behind

Result = TypeVar("Result")

logger = logging.getLogger("ds_attn")


class CheckpointSettings:
    """One engine's. They hold while it runs, and elsewhere if it is the newest engine that is alive."""

    def __init__(
        self, section: Mapping[str, Any], group: ProcessGroup | None = None, keep_attention: bool = False
    ) -> None:
        """`section` is "activation_checkpointing", and `group` the model ranks that may split an input."""
        self.store = ActivationStore(section, group)
        self.keep_attention = keep_attention
        self.synchronize = bool(section.get("synchronize_checkpoint_boundary"))
        self.profile = bool(section.get("profile"))

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        token = _in_force.set(self)
        try:
            yield
        finally:
            _in_force.reset(token)

    def become_default(self) -> None:
        _alive[self] = None

    def retire(self) -> None:
        _alive.pop(self, None)

    @staticmethod
    def current() -> "CheckpointSettings":
        return _in_force.get() or [CheckpointSettings({}), *_alive][-1]


_in_force: ContextVar[CheckpointSettings | None] = ContextVar("ds_attn_checkpoint_settings", default=None)
_alive: weakref.WeakKeyDictionary[CheckpointSettings, None] = weakref.WeakKeyDictionary()


def checkpoint(fn: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call `fn(*args, **kwargs)`, keep only its inputs, and run it again in the backward pass.

    Arguments and results may be anything. After `ds_attn.initialize`, the config's
    "activation_checkpointing" section says where the inputs are kept.
    """
    return checkpoint_modules(None, fn, *args, **kwargs)


def checkpoint_modules(
    modules: Iterable[nn.Module] | None, fn: Callable[..., Result], /, *args: Any, **kwargs: Any
) -> Result:
    """`checkpoint`, for a caller who knows which modules `fn` runs."""
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    kwargs.pop("use_reentrant", None)  # callers that expect torch's function pass it
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(fn, *args, use_reentrant=False, **kwargs)
    if modules is None:
        modules = [module for value in (fn, *args, *kwargs.values()) for module in modules_behind(value)]
    segment = _Segment(fn, args, kwargs, modules)
    outputs = torch.utils.checkpoint.checkpoint(
        segment,
        *segment.device_markers,
        use_reentrant=False,
        # A frozen weight is empty again by the time that torch would compare its shape.
        determinism_check="none" if segment.deepspeed.under_zero3 else "default",
    )
    segment.save_inputs()
    return outputs


class _Input:
    """A segment's input. It is copied before the first run, in case that changes it in place."""

    def __init__(self, tensor: Tensor, places: list[int], store: ActivationStore) -> None:
        self.places, self._requires_grad = places, tensor.requires_grad
        self._stored, self._unpack = store.put(tensor)
        is_fixed = tensor.is_inference() or (tensor.layout == torch.strided and 0 in tensor.stride())
        is_fixed = is_fixed or (tensor.is_leaf and tensor.requires_grad)
        self._copy = tensor.detach().clone() if self._stored is tensor and not is_fixed else None
        self._tensor, self._version = tensor, None if is_fixed else tensor._version

    def to_save(self) -> Tensor:
        self._was_changed = self._version is not None and self._tensor._version != self._version
        return self._copy if self._was_changed and self._copy is not None else self._stored

    def let_go(self) -> None:
        del self._tensor, self._stored, self._copy

    def restore(self, saved: Tensor) -> Tensor:
        tensor = self._unpack(saved)
        return tensor.detach().requires_grad_(self._requires_grad).clone() if self._was_changed else tensor


class _Saved(torch.autograd.Function):
    """Saves tensors as any operation would: an outer checkpoint drops them, and a later change is noticed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.detach()


class _Segment:
    """One checkpointed call. The first run gets the caller's own arguments, later runs the stored ones."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any, modules: Iterable[nn.Module]) -> None:
        self.fn = fn
        self.settings = CheckpointSettings.current()
        self.first_arguments: tuple[Any, ...] = (args, kwargs)
        self.leaves, self.structure = pytree.tree_flatten(self.first_arguments)
        # One tensor given twice must come back as one: `MultiheadAttention` asks `query is key`.
        places: dict[Tensor, list[int]] = {}
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter):
                places.setdefault(leaf, []).append(index)
                self.leaves[index] = None
        # Torch restores the generators of the devices that it sees.
        self.device_markers = [torch.empty(0, device=device) for device in {one.device for one in places}]
        self.inputs = [_Input(tensor, at, self.settings.store) for tensor, at in places.items()]
        self.saved: Any = None
        self.buffers = BufferHistory(modules)
        self.attention_results: list[tuple[Tensor, Tensor]] = []
        self.deepspeed = ForwardState()

    def save_inputs(self) -> None:
        self.buffers.forget_large_constants()
        self.saved = _Saved.apply(
            torch.empty(0, requires_grad=True), *(kept.to_save() for kept in self.inputs)
        )
        for kept in self.inputs:
            kept.let_go()

    def __call__(self, *_: Tensor) -> Any:
        if self.first_arguments:
            args, kwargs = self.first_arguments
            self.first_arguments = ()
            return self._run(args, kwargs, self._record_attention, "forward")
        leaves = list(self.leaves)
        if self.saved is None:  # `fn` itself differentiates, so its first run has not ended
            tensors = [kept.to_save() for kept in self.inputs]
        else:
            tensors = self.saved.grad_fn.saved_tensors
        for kept, saved in zip(self.inputs, tensors, strict=True):
            tensor = kept.restore(saved)
            for index in kept.places:
                leaves[index] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = ((out.detach(), lse.detach()) for out, lse in self.attention_results)
        with self.settings.in_force(), self.deepspeed.again(), self.buffers.rewound():
            return self._run(args, kwargs, lambda _: next(results), "recomputation")

    def _run(self, args: Any, kwargs: Any, on_attention: Callable[[Forward], Any], phase: str) -> Any:
        with (
            self._at_boundary(phase),
            intercept_forward(on_attention if self.settings.keep_attention else None),
        ):
            outputs = self.fn(*args, **kwargs)
        if self.deepspeed.under_zero3:
            return pytree.tree_map_only(Tensor, _recompute_before, outputs)
        return outputs

    def _record_attention(self, forward: Forward) -> tuple[Tensor, Tensor]:
        out, lse = forward()
        self.attention_results.append((out.detach(), lse.detach()))
        return out, lse

    @contextlib.contextmanager
    def _at_boundary(self, phase: str) -> Iterator[None]:
        waits = (self.settings.synchronize or self.settings.profile) and torch.cuda.is_initialized()
        if waits:
            torch.cuda.synchronize()
        start = time.perf_counter()
        try:
            yield
        finally:  # torch ends a recomputation early with an exception
            if waits:
                torch.cuda.synchronize()
            if self.settings.profile:
                logger.warning("checkpoint %s took %.2f ms", phase, 1000 * (time.perf_counter() - start))


def _recompute_before(output: Tensor) -> Tensor:
    return _RecomputeFirst.apply(output) if output.grad_fn is not None else output


class _RecomputeFirst(torch.autograd.Function):
    """Starts the recomputation as soon as a gradient reaches the segment, and lets it run to its end.

    Left to torch it would start inside a module's backward. ZeRO-3's hooks would then release, after the
    recomputed forward, the weights that this backward is using.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output.new_empty(0))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (_,) = ctx.saved_tensors
        return gradient
