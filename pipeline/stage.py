"""How one stage of a PipelineModule runs its layers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import deepspeed
import torch
import torch.utils.checkpoint
from deepspeed.runtime.utils import set_random_seed
from torch import nn

from ds_attn.runtime.checkpointing import checkpoint

_KNOWN_CHECKPOINTS = (
    checkpoint,
    deepspeed.checkpointing.checkpoint,
    deepspeed.checkpointing.non_reentrant_checkpoint,
    torch.utils.checkpoint.checkpoint,
)
_NO_LABELS: Any = object()


class StageModule(deepspeed.PipelineModule):
    """A PipelineModule that hands each layer exactly what the last returned, and checkpoints with ours."""

    @classmethod
    def adopt(cls, module: Any) -> None:
        """Make a module that is already built one of these, beneath any subclass of the user's."""
        if type(module) is deepspeed.PipelineModule:
            module.__class__ = cls
        elif not isinstance(module, cls):
            module.__class__ = type(type(module).__name__, (type(module), cls), {})

    def layer_module(self, local_index: int) -> nn.Module | None:
        """The module behind one of this stage's layers; a plain function has none."""
        layer = self.forward_funcs[local_index]
        spec = self._layer_specs[self._local_start + local_index]
        if isinstance(spec, deepspeed.pipe.TiedLayerSpec):
            return self.tied_modules[spec.key]
        return layer if isinstance(layer, nn.Module) else None

    def describe_last_layer(self) -> str:
        layer = self.forward_funcs[-1] if self.forward_funcs else None
        return f"layer {self._local_stop - 1} ({getattr(layer, '__name__', type(layer).__name__)})"

    def lend_parameters(self) -> None:
        """Before ZeRO-3 starts: it gathers a module's weights only for that module's own forward."""
        for index, layer in enumerate(self.forward_funcs):
            if (owner := self.layer_module(index)) is not None and owner is not layer:
                self.add_module(f"borrower_{index}", _Borrower(owner.parameters()))

    def can_fuse_loss(self) -> bool:
        """Whether `loss_fn.from_hidden` may stand in for the last layer and the loss."""
        last = self.forward_funcs[-1] if self.forward_funcs else None
        fuses = (
            hasattr(self.loss_fn, "from_hidden") and isinstance(last, nn.Module) and self.loss_fn.fuses(last)
        )
        if not fuses or type(self).forward is not StageModule.forward:
            return False
        # A user's hook on the layer expects to see the logits.
        hooks = (
            hook
            for module in (self, *self.forward_funcs[-1].modules())
            for kind in ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
            for hook in getattr(module, kind).values()
        )
        return all(getattr(hook, "__module__", "").startswith(("deepspeed.", "ds_attn.")) for hook in hooks)

    def forward(self, forward_input: Any, *, labels: Any = _NO_LABELS) -> Any:
        """The stage's output or, given `labels`, the fused loss."""
        self.micro_offset += 1
        count = len(self.forward_funcs) - (labels is not _NO_LABELS)
        interval = self.activation_checkpoint_interval
        value = forward_input
        for start in range(0, count, interval or max(count, 1)):
            indices = range(start, min(start + (interval or count), count))
            run = functools.partial(self._run_layers, indices, self.micro_offset)
            value = self._checkpoint(run, value) if interval and self._is_worth_it(indices) else run(value)
        return (
            value if labels is _NO_LABELS else self.loss_fn.from_hidden(self.forward_funcs[-1], value, labels)
        )

    def _run_layers(self, indices: range, micro_offset: int, value: Any) -> Any:
        for index in indices:
            self.curr_layer = int(self._local_start) + index
            if self.seed_layers:
                (self.seed_fn or set_random_seed)(self.base_seed * (micro_offset + 1) + self.curr_layer)
            layer, borrower = self.forward_funcs[index], getattr(self, f"borrower_{index}", None)
            value = layer(value) if borrower is None else borrower(value, layer=layer)
        return value

    def _is_worth_it(self, indices: range) -> bool:
        return self._is_checkpointable(self.forward_funcs[indices.start : indices.stop])

    def _checkpoint(self, run: Callable[[Any], Any], value: Any) -> Any:
        chosen = self.activation_checkpoint_func
        if getattr(chosen, "func", chosen) in _KNOWN_CHECKPOINTS:
            return checkpoint(run, value)
        # The user's own function may be reentrant, which is right only if some input needs a gradient.
        entries = value if isinstance(value, tuple) else (value,)
        if not any(isinstance(entry, torch.Tensor) and entry.requires_grad for entry in entries):
            return checkpoint(run, value)
        return chosen(lambda *again: run(again), *entries) if entries is value else chosen(run, value)


class _Borrower(nn.Module):
    """Calls a tied layer's `forward_fn` with its parameters gathered, forward and backward."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        for parameter in parameters:
            deepspeed.zero.register_external_parameter(self, parameter)

    def forward(self, value: Any, *, layer: Callable[[Any], Any]) -> Any:
        return layer(value)
